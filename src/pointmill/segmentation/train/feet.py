"""Training the check for feet, on the training data of a config as it is and as if in feet.

python -m pointmill.segmentation.train.feet CONFIG WEIGHTS
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pointmill.config.classes import BUILDING
from pointmill.config.documents import read_layers
from pointmill.config.experiment import experiment_of
from pointmill.crs import FOOT
from pointmill.datasets.entries import dataset_entries, open_dataset
from pointmill.segmentation.config import SegmentationExperiment
from pointmill.segmentation.feet import EPSILON, FEATURES, middle_sample, voxel_features
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.train.cache import CELL_VOXELS, prepare

Sample = tuple[np.ndarray, int]  # voxel features, and the row of `_SCALES` to tell from them

_SCALES = np.array([(1, 1, 1), (1, 1, 1 / FOOT.metres), (1 / FOOT.metres,) * 3])
_SAMPLES, _BUILT = 5000, 0.03  # the fraction of the points that makes a place built up
_WIDTH, _STEPS, _BATCH, _VOXELS = 48, 3000, 48, 512
_FEWEST_POINTS = 2000


class FeetNetwork(nn.Module):
    """The layers that `feet.odds_of_feet` runs."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.third, self.last = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, len(_SCALES))

    def forward(self, features: Tensor) -> Tensor:
        described = self.second(self.first(features).relu()).relu()
        return self.last(self.third((described.mean(dim=-2) + EPSILON).log()).relu())


def samples_of(experiment: SegmentationExperiment, rng: np.random.Generator) -> list[Sample]:
    """Random windows, each at all three scales. One with no buildings is to pass at any scale."""
    spec, files, weights = SegmentationSpec.for_experiment(experiment), [], []
    with ThreadPoolExecutor(1) as pool:
        for entry in dataset_entries(experiment.data, "train"):
            may_be_built = spec.scheme.members(entry.classes)[
                :, spec.scheme.index_of_code[BUILDING]
            ]
            for part in open_dataset(experiment, entry, "train"):
                files.append((prepare(part, spec, (), pool, 1, lambda _: None), may_be_built))
                weights.append(entry.weight)
    samples: list[Sample] = []
    while len(samples) < _SAMPLES:
        file, may_be_built = files[rng.choice(len(files), p=np.divide(weights, sum(weights)))]
        cell, size = rng.choice(file.tallies()), file.spec.voxel_size
        side = round(rng.uniform(50, 200) / size**0.5 / CELL_VOXELS)
        patch = file.read((cell["x"] - side // 2, cell["y"] - side // 2), side)
        kept = rng.random(len(patch.xyz)) < 0.15 ** (rng.random() ** 3)
        xyz, codes = patch.xyz[kept] * rng.uniform(0.85, 1.25, 2)[[0, 0, 1]], patch.codes[kept]
        for unit, scale in enumerate(_SCALES if len(xyz) >= _FEWEST_POINTS else ()):
            middle = middle_sample(xyz * scale)
            built = np.mean(codes[middle] == BUILDING) > _BUILT
            if not unit or built or may_be_built[codes[middle]].mean() < _BUILT / 10:
                samples.append((voxel_features(xyz[middle] * scale), unit * int(built)))
    return samples


def fit(samples: list[Sample], rng: np.random.Generator) -> dict[str, np.ndarray]:
    torch.manual_seed(0)
    network = FeetNetwork()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.03)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, _STEPS, pct_start=0.1)
    for _ in range(_STEPS):
        features, units = zip(
            *(samples[i] for i in rng.integers(len(samples), size=_BATCH)), strict=True
        )
        batch = np.array([own[rng.integers(len(own), size=_VOXELS)] for own in features])
        logits, truth = network(torch.from_numpy(batch)), torch.tensor(units)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, truth).backward()
        optimizer.step()
        schedule.step()
    return {name: weights.numpy() for name, weights in network.state_dict().items()}


if __name__ == "__main__":
    config, out = map(Path, sys.argv[1:])
    generator = np.random.default_rng(0)
    settings = experiment_of(*(layer for _, layer in read_layers(config)))
    np.savez(out, allow_pickle=False, **fit(samples_of(settings, generator), generator))
