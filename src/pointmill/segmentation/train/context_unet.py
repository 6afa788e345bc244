"""The layers of the context network, and its training.

python -m pointmill.segmentation.train.context_unet CONFIG FOLDER [KEY=VALUE ...]
"""

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from pointmill.cloud import concatenate_clouds
from pointmill.config.data import DatasetEntry
from pointmill.config.documents import parse_overrides, read_layers
from pointmill.config.experiment import experiment_of
from pointmill.config.schedules import RunPosition
from pointmill.datasets.entries import dataset_entries, open_dataset
from pointmill.networks.network import TaskNetwork
from pointmill.networks.onnx_export import write_graph
from pointmill.runtime.tensors import Tensor as Port
from pointmill.segmentation.config import SegmentationExperiment
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.tiling import fields_to_read
from pointmill.segmentation.train.context_data import SIDE, labelled_raster, random_crop
from pointmill.threads import thread_count
from pointmill.training.optimizer import Optimizer

_INPUTS, _WIDTHS = 22, (16, 32, 48, 64, 96)
_FIRST_MASKED = 2  # finer levels reach less than a block
_LOSS_WEIGHTS = (1.0, 1.0, 2.0, 1.0)  # for each of `ODDS`
_SMALL = 0.6 * SIDE  # four rasters narrower than this share a crop
_COPIES_PER_JOB, _CALIBRATING_CROPS = 16, 64


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(nn.Sequential(layer, nn.BatchNorm2d(outputs)), nn.ReLU(inplace=True))


class ContextUNet(TaskNetwork):
    """A U-Net over `context_inputs`, whose sides are multiples of 16.

    Its coarse levels are 0 wherever there is no data, so empty space around a survey changes
    nothing. An empty cell gets the mean of its neighbours' outputs.
    """

    outputs = ("odds",)

    def __init__(
        self,
        inputs: int = _INPUTS,
        widths: Sequence[int] = _WIDTHS,
        biases: Sequence[float] = (0.5, -4, -4, -1.5),  # one for each output
    ) -> None:
        super().__init__(None)
        self.inputs, pairs = inputs, list(pairwise(widths))
        self.enter = nn.ModuleList(
            [_convolution(inputs, widths[0]), *(_convolution(a, b, 2, 2) for a, b in pairs)]
        )
        self.encode = nn.ModuleList(
            nn.ModuleList(_convolution(width, width) for _ in range(1 + (level >= _FIRST_MASKED)))
            for level, width in enumerate(widths)
        )
        self.rise = nn.ModuleList(_convolution(coarse, fine, 1) for fine, coarse in pairs)
        self.decode = nn.ModuleList(_convolution(width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], len(biases), 1)
        self.head.bias = nn.Parameter(torch.tensor(biases, dtype=torch.float32))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x = inputs["cells"]
        masks, skips = [x[:, :1]], []
        for _ in self.decode:
            masks.append(functional.max_pool2d(masks[-1], 2))

        def masked(values: Tensor, level: int) -> Tensor:
            return values * masks[level] if level >= _FIRST_MASKED else values

        for level, blocks in enumerate(self.encode):
            x = masked(self.enter[level](x), level)
            for block in blocks.children():
                x = x + masked(block(x), level)
            skips.append(x)
        for level in reversed(range(len(self.decode))):
            above = functional.interpolate(self.rise[level](x), scale_factor=2.0)
            x = masked(skips[level] + above, level)
            x = x + masked(self.decode[level](x), level)
        odds, filled = self.head(x), masks[0]
        if self.training:
            return odds
        total, count = (functional.avg_pool2d(grid, 3, 1, 1) for grid in (odds * filled, filled))
        return odds * filled + (1 - filled) * total / count.clamp(min=0.01)


def _rasters(
    experiment: SegmentationExperiment, job: tuple[DatasetEntry, range]
) -> list[np.ndarray]:
    entry, indices = job
    spec, dataset = (
        SegmentationSpec.for_experiment(experiment),
        open_dataset(experiment, entry, "train"),
    )
    rasters = []
    for index in indices:
        cloud = concatenate_clouds(dataset[index].file.chunks(fields_to_read(spec), 1))
        rasters.append(labelled_raster(cloud, spec.scheme.members(entry.classes), spec))
    return rasters


def prepare(
    experiment: SegmentationExperiment, folder: Path
) -> tuple[list[np.ndarray], np.ndarray]:
    """The rasters of all training datasets, kept in `folder`, and the chance of drawing each.

    A dataset's weight is its share of the crops.
    """
    rasters, chances = [], []
    with ProcessPoolExecutor(thread_count(None), get_context("spawn")) as pool:
        for number, entry in enumerate(dataset_entries(experiment.data, "train")):
            if not (path := folder / f"rasters{number}.npz").exists():
                indices = range(len(open_dataset(experiment, entry, "train")))
                step = min(_COPIES_PER_JOB, -(-len(indices) // 8))
                jobs = [(entry, indices[start : start + step]) for start in indices[::step]]
                made = pool.map(partial(_rasters, experiment), jobs)
                np.savez(path, *(raster for some in made for raster in some))
                print(f"Prepared {len(indices)} rasters in {path}", flush=True)
            own = list(np.load(path).values())
            sizes = np.sqrt(np.minimum([np.count_nonzero(raster[0]) for raster in own], SIDE**2))
            rasters += own
            chances += list(entry.weight * sizes / sizes.sum())
    return rasters, np.divide(chances, sum(chances))


def _sample(
    rasters: Sequence[np.ndarray], chances: np.ndarray, small: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    if not small[index := rng.choice(len(rasters), p=chances)]:
        return list(random_crop(rasters[index], SIDE, rng))
    others = rng.choice(len(rasters), 3, p=chances * small / (chances @ small))
    crops = [random_crop(rasters[own], SIDE // 2, rng) for own in (index, *others)]
    return [np.block([[a, b], [c, d]]) for a, b, c, d in zip(*crops, strict=True)]


def context_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy over the known targets, plus soft IoU for each of `ODDS`."""
    known, truth = ~targets.isnan(), targets.nan_to_num()
    entropy = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none") * known
    cells = known[:, 0].sum().clamp(min=1)
    odds = logits.sigmoid() * known
    overlap, total = (odds * truth).sum((0, 2, 3)), (odds + truth).sum((0, 2, 3))
    missed = (1 - overlap / (total - overlap + 1)) * truth.sum((0, 2, 3)).clamp(max=100) / 100
    return entropy.sum((0, 2, 3)) @ torch.tensor(_LOSS_WEIGHTS) / cells + 0.1 * missed.sum()


def train_context(experiment: SegmentationExperiment, folder: Path) -> None:
    """Train a context network by the experiment's data, batch size and `training` section."""
    folder.mkdir(parents=True, exist_ok=True)
    settings, (rasters, chances) = experiment.training, prepare(experiment, folder)
    small = np.array([max(raster.shape[1:]) < _SMALL for raster in rasters])
    chances /= 1 + 3 * small
    chances /= chances.sum()
    torch.manual_seed(settings.seed)
    network = ContextUNet().to(memory_format=torch.channels_last)
    optimizer, rng = Optimizer(network, settings.optimizer), np.random.default_rng(settings.seed)

    def batch(size: int) -> tuple[dict[str, Tensor], Tensor]:
        crops = [_sample(rasters, chances, small, rng) for _ in range(size)]
        cells, targets = (torch.from_numpy(np.array(part)) for part in zip(*crops, strict=True))
        return {"cells": cells.contiguous(memory_format=torch.channels_last)}, targets

    if settings.init:
        load_context_graph(network, Path(settings.init), batch(_CALIBRATING_CROPS)[0])
    steps, losses = settings.steps or 1, []
    for step in range(steps):
        (inputs, targets), now = (
            batch(experiment.dataloader.batchsize),
            RunPosition(step, step / steps),
        )
        with (mixed := torch.autocast("cpu", torch.bfloat16, settings.precision == "bfloat16")):
            logits = network(inputs)
        network.zero_grad()
        (loss := context_loss(logits.float().contiguous(), targets)).backward()
        with mixed:
            optimizer.step(settings.rate(now), settings.momentum(now))
        losses.append(loss.item())
        if len(losses) % 100 == 0:
            print(f"Step {step + 1} of {steps}: loss {np.mean(losses[-100:]):.3f}", flush=True)
    with torch.no_grad():  # BatchNorm's last few batches are too small a sample
        torch.optim.swa_utils.update_bn((batch(_CALIBRATING_CROPS)[0] for _ in range(8)), network)
    write_context_graph(network, folder / "context.onnx")


@torch.no_grad()
def load_context_graph(network: ContextUNet, path: Path, inputs: Mapping[str, Tensor]) -> None:
    """Take the weights of an exported network, and split BatchNorm off again by a batch."""
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    weights, hooks = (torch.tensor(array) for array in arrays if array.ndim), []

    def unfold(bias: Tensor, norm: nn.BatchNorm2d, given: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(given[0], (0, 2, 3), correction=0)
        scale = (variance + norm.eps).sqrt()
        state = {
            "weight": scale,
            "bias": bias + mean,
            "running_mean": mean,
            "running_var": variance,
        }
        norm.load_state_dict(state, strict=False)

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            for own in layer.parameters():
                own.copy_(next(weights))
        elif isinstance(layer, nn.BatchNorm2d):
            hooks.append(layer.register_forward_pre_hook(partial(unfold, next(weights))))
    network(inputs)
    for hook in hooks:
        hook.remove()


def write_context_graph(network: ContextUNet, path: Path) -> None:
    example = {"cells": np.zeros((1, network.inputs, 64, 80), np.float32)}
    network = network.to(memory_format=torch.contiguous_format)
    write_graph(network, example, [Port("cells", (1, network.inputs, None, None), "float32")], path)


if __name__ == "__main__":
    layers = (layer for _, layer in read_layers(Path(sys.argv[1])))
    train_context(experiment_of(*layers, **parse_overrides(sys.argv[3:])), Path(sys.argv[2]))
