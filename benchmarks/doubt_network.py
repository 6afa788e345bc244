"""Trains the network that finds doubtful places. Run it in the folder of the training data."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from benchmarks.doubt_examples import draw_example
from benchmarks.tools.score_patches import LEAST_CELLS
from pointmill.config.documents import read_layers
from pointmill.config.experiment import experiment_of
from pointmill.products.doubts import witnesses as w
from pointmill.segmentation.train.context_unet import ContextUNet, write_context_graph

_SIDE, _BATCH, _WIDTHS = 48, 24, (16, 32, 48, 64)
_AT_ERRORS, _SPECKS, _USUAL_PATCH = 0.5, 0.3, 60  # a share of the crops; a weight; cells


def weights_of(wrong: np.ndarray) -> np.ndarray:
    """Each wrong cell's weight. A patch is one correction, so a large one counts for less."""
    weights = np.ones(wrong.shape, np.float32)
    for own, cells in zip(weights, wrong, strict=True):
        patches, _ = ndimage.label(cells, np.ones((3, 3)))
        sizes = np.bincount(patches.ravel())
        by_size = np.where(sizes < LEAST_CELLS, _SPECKS, 2 * np.sqrt(_USUAL_PATCH / sizes.clip(1)))
        own[cells] = by_size.clip(max=4)[patches[cells]]
    return weights


def load(path: Path) -> np.ndarray:
    """An example as one array: its witnesses, its wrong cells, and their weights."""
    saved = np.load(path)
    grids = np.concatenate([saved["grids"], saved["wrong"], weights_of(saved["wrong"])])
    grids = np.pad(grids, [(0, 0), *[(_SIDE // 4, _SIDE)] * 2], constant_values=np.nan)
    for counts in (grids[: w.TERRAIN], grids[w.ROUGHNESS :]):
        np.nan_to_num(counts, copy=False)
    return grids


def crop(grids: np.ndarray, errors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    last = np.subtract(grids.shape[1:], 1.75 * _SIDE).clip(0).astype(int)
    x, y = rng.integers(last + 1)
    if len(errors) and rng.random() < _AT_ERRORS:
        x, y = (rng.choice(errors) - rng.integers(4, _SIDE - 4, 2)).clip(0, last + _SIDE // 4)
    own = np.rot90(grids[:, x : x + _SIDE, y : y + _SIDE], rng.integers(4), (1, 2))
    own = own[:, ::-1] if rng.random() < 0.5 else own
    return np.concatenate([w.network_inputs(own[: w.CHANNELS]), own[w.CHANNELS :]])


def train(examples: Sequence[np.ndarray], steps: int, seed: int = 0) -> ContextUNet:
    rng, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    heavy = [own[-4:] * own[-8:-4] >= 1 for own in examples]
    errors = [np.argwhere(own.any(axis=0)) for own in heavy]
    chances = np.sqrt([np.isfinite(own[w.TOP]).sum() for own in examples])

    def batch() -> list[torch.Tensor]:
        chosen = rng.choice(len(examples), _BATCH, p=chances / chances.sum())
        crops = torch.from_numpy(np.array([crop(examples[n], errors[n], rng) for n in chosen]))
        cells = crops[:, :-8].contiguous(memory_format=torch.channels_last)
        return [cells, crops[:, -8:-4], crops[:, -4:] * cells[:, :1]]

    network = ContextUNet(batch()[0].shape[1], _WIDTHS, [-4.0] * 4)
    network = network.to(memory_format=torch.channels_last)
    optimizer, losses = torch.optim.AdamW(network.parameters(), weight_decay=0.1), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.006, steps, pct_start=0.1)
    for step in range(1, steps + 1):
        cells, wrong, weights = batch()
        with torch.autocast("cpu", torch.bfloat16):
            logits = network({"cells": cells})
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(logits.float(), wrong, weights)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 500 == 0:
            print(f"Step {step} of {steps}: loss {np.mean(losses[-500:]):.4f}", flush=True)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn(({"cells": batch()[0]} for _ in range(40)), network)
    return network.eval()


def _save_example(config: Path, models: Sequence[str], path: Path) -> None:
    experiment = experiment_of(*(layer for _, layer in read_layers(config)))
    np.savez(path, **draw_example(experiment, models, int(path.stem)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="that of the built-in model")
    parser.add_argument("out", type=Path, help="a folder for the examples and the network")
    parser.add_argument("models", nargs="+", help="those that classify the examples")
    parser.add_argument("--examples", type=int, default=800)
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    paths = [args.out / f"{seed}.npz" for seed in range(args.examples)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        missing = [path for path in paths if not path.exists()]
        list(pool.map(partial(_save_example, args.config, args.models), missing))
    write_context_graph(train([*map(load, paths)], args.steps), args.out / "doubts.onnx")


if __name__ == "__main__":
    main()
