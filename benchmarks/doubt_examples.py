"""Examples for the network that finds doubtful places: classified clouds, and their wrong cells.

The clouds are drawn from the built-in model's training data. That model is seldom wrong on those,
so they are also stretched, classified by earlier models, and given errors of other tools' kinds.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy import ndimage

import pointmill
from benchmarks.tools.score_patches import wrong_cells
from pointmill.cloud import PointCloud, concatenate_clouds
from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays, Cache
from pointmill.collection.codes import Codes
from pointmill.collection.executor import Executor
from pointmill.collection.run import run_stages
from pointmill.collection.summary import Content, SummaryWriter
from pointmill.collection.survey import Survey
from pointmill.config.classes import BRIDGE, BUILDING, GROUND, VEGETATION, WATER
from pointmill.datasets.entries import dataset_entries, open_dataset
from pointmill.geometry.tin import Tin
from pointmill.products.doubts import witnesses as w
from pointmill.progress import collecting_warnings
from pointmill.segmentation.config import SegmentationExperiment
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.tiling import fields_to_read

_MOST_POINTS, _WIDEST = 200_000, 240.0  # of an example; metres
_SIMULATED = 0.4  # the weight of a simulated dataset, beside that in the config
_STRETCHED, _PLANTED = 0.5, 0.35  # the shares of the examples
_RAISED, _UNKNOWN = 102, 0  # as the scorer has them


@dataclass(frozen=True)
class _Witnesses:
    needs = w.NEEDS

    def on_block(self, block: Block) -> Arrays:
        grids = w.witnesses(block)[:, w.PAD : -w.PAD, w.PAD : -w.PAD]
        return {str(channel): grid for channel, grid in enumerate(grids)}


def example(cloud: PointCloud, truth: np.ndarray) -> Arrays:
    """The witnesses of a classified cloud, and its wrong cells of each of the network's kinds."""
    cloud = PointCloud(cloud.xyz - cloud.xyz.min(axis=0), cloud.fields)
    codes = cloud.fields["classification"]
    _, wrong = wrong_cells(cloud.xyz, truth, codes)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        writer = SummaryWriter(Content(Codes(), for_check=True), Cache(Path(folder)), stack)
        writer.add(cloud)
        survey = Survey({Path(): writer.finish("all")}, Cache(Path(folder)))
        [parts] = run_stages(survey, [_Witnesses()], Executor(None, 1)).parts
        extent = np.array([(0, 0), wrong["false"].shape])
        grids = np.array([parts.window(str(n), extent, 1) for n in range(w.CHANNELS)])
    for counts in (grids[: w.TERRAIN], grids[w.ROUGHNESS :]):
        np.nan_to_num(counts, copy=False)
    is_high = np.zeros_like(wrong["terrain"])
    if len(cells := np.argwhere(wrong["terrain"])):
        true = Tin(cloud.xyz[np.isin(truth, [GROUND, WATER])]).heights(cells + 0.5)[0]
        is_high[*cells.T] = grids[w.TERRAIN][*cells.T] > true
    kinds = wrong["false"], wrong["missed"], is_high, wrong["terrain"] & ~is_high
    return {"grids": grids, "wrong": np.array(kinds)}


def draw_example(experiment: SegmentationExperiment, models: Sequence[str], seed: int) -> Arrays:
    rng, spec = np.random.default_rng(seed), SegmentationSpec.for_experiment(experiment)
    entries = [e for e in dataset_entries(experiment.data, "train") if "whole" not in str(e.path)]
    weights = np.array([e.weight * (_SIMULATED if e.name == "Simulated" else 1) for e in entries])
    entry = entries[rng.choice(len(entries), p=weights / weights.sum())]
    dataset = open_dataset(experiment, entry, "train")
    file = dataset[int(rng.integers(len(dataset)))].file
    cloud = _varied(concatenate_clouds(file.chunks(fields_to_read(spec), 1)), rng)
    truth = _scorer_codes(spec.scheme.members(entry.classes), spec)[cloud.fields["classification"]]
    fields = {k: v for k, v in cloud.fields.items() if k != "classification" and rng.random() < 0.9}
    with collecting_warnings(silent=True):
        [result] = _model(models[rng.integers(len(models))])(PointCloud(cloud.xyz, fields))
        codes = result.labels.copy()
    if rng.random() < _PLANTED:
        _plant_errors(cloud.xyz, codes, rng)
    return example(PointCloud(cloud.xyz, {**fields, "classification": codes}), truth)


@cache
def _model(name: str) -> pointmill.Predictor:
    return pointmill.Predictor(name, threads=1, units="m", up="z")


def _varied(cloud: PointCloud, rng: np.random.Generator) -> PointCloud:
    away = np.abs(cloud.xyz[:, :2] - cloud.xyz[rng.integers(len(cloud)), :2]).max(axis=1)
    is_kept = (away < _WIDEST / 2) & (rng.random(len(cloud)) < rng.choice([1, 0.6, 0.3]))
    nearest = np.argsort(away + 1e9 * ~is_kept)[: min(is_kept.sum(), _MOST_POINTS)]
    cloud = cloud[np.sort(nearest)]
    scale = np.exp(rng.normal(0, 0.22, 2))[[0, 0, 1]] if rng.random() < _STRETCHED else 1
    return PointCloud((cloud.xyz - cloud.xyz.min(axis=0)) * scale, cloud.fields)


def _scorer_codes(members: np.ndarray, spec: SegmentationSpec) -> np.ndarray:
    """For each of a dataset's codes, the one that the scorer treats alike."""
    terrain, built = (
        members[:, spec.scheme.index_of_code[codes]].sum(axis=1)
        for codes in ([GROUND, WATER], [BUILDING])
    )
    kinds = members.sum(axis=1)
    cases = [kinds == 0, terrain == kinds, built == kinds, built > 0]
    return np.select(cases, [_UNKNOWN, GROUND, BUILDING, _RAISED], 1)


def _plant_errors(xyz: np.ndarray, codes: np.ndarray, rng: np.random.Generator) -> None:
    """Give a few objects, or parts of those, a wrong class."""
    slips = [(BUILDING, 1), (BUILDING, GROUND), (VEGETATION, BUILDING), (VEGETATION, GROUND)]
    slips += [(GROUND, 1), (GROUND, BUILDING), (BRIDGE, GROUND)]
    cells = xyz[:, :2].astype(int)
    for before, after in rng.choice(slips, rng.integers(1, 6)):
        if not len(own := np.flatnonzero(codes == before)):
            continue
        centre, grid = rng.choice(own), np.zeros(cells.max(axis=0) + 1, bool)
        reach = np.exp(rng.uniform(1, 4 if before == BUILDING else 2.5)) * rng.uniform(0.7, 1.4, 2)
        own = own[np.hypot(*((xyz[own, :2] - xyz[centre, :2]) / reach).T) < 1]
        grid[*cells[own].T] = True
        objects, _ = ndimage.label(ndimage.binary_dilation(grid))
        codes[own[objects[*cells[own].T] == objects[*cells[centre]]]] = after
