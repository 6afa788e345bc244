"""Contours of the terrain, as 3D lines.

They are traced on one smoothed surface, so no two cross. That surface stays within a fifth of the
interval of the terrain, so smoothing never moves a line far, however flat the land.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import contourpy
import numpy as np
import shapely
from scipy import ndimage

from pointmill.collection.block import Block, grown
from pointmill.collection.cache import Arrays
from pointmill.collection.run import Needs, Parts
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from pointmill.geometry.grids import trimmed
from pointmill.geometry.shapes import clipped
from pointmill.products.lengths import Resolution, parse_interval, parse_resolution
from pointmill.products.product import Made, Product, checked_by, option
from pointmill.products.run import ProductRun
from pointmill.progress import counted

_LEEWAY = 0.2  # of the interval
_SMOOTHING = 4.0, 2.0, 1.0  # cells, as the deviation of each round
_PAD = 1 + sum(round(3 * sigma) + 1 for sigma in _SMOOTHING)
_OFF_LEVEL = 1e-3  # of the interval. Lines would touch at a cell that had just their height.
_BATCH = 500_000  # vertices


class Contours(Product):
    """Write the contours of the terrain as 3D lines, with `elevation` and `index`."""

    interval: Annotated[float | str, checked_by(parse_interval)] = option(
        0.5, "METRES", "The height between contours. It may have a unit, as in 2ft."
    )
    index_every: int = option(5, "N", "Which contours are index lines.", ge=1)
    min_length: float = option(10.0, "METRES", "The shortest contour.", ge=0)
    resolution: Resolution = 1.0

    @property
    def only_terrain(self) -> bool:
        return True

    def claim(self, run: ProductRun, out: Path) -> LayerOutput:
        return run.claim_layers(out, "contours")

    def stage(self, run: ProductRun, claimed: LayerOutput) -> "Tracing":
        plan, height = run.frame.metres_per_unit, run.frame.metres_per_height_unit
        interval = parse_interval(self.interval, height) * height
        return Tracing(parse_resolution(self.resolution, plan) * plan, interval, self.min_length)

    def write(self, run: ProductRun, claimed: LayerOutput, parts: Parts) -> Made:
        """Write them from the lowest up, some levels at a time."""
        frame, count, cell = run.frame, 0, self.stage(run, claimed).cell
        step = parse_interval(self.interval, frame.metres_per_height_unit)
        limit = shapely.transform(run.region.limit_in_metres, lambda xy: xy / cell - 0.5)

        def features(lines: np.ndarray, levels: np.ndarray) -> Features:
            nonlocal count
            is_kept = shapely.length(lines) * cell >= self.min_length
            lines, owners = clipped(lines[is_kept], limit)
            xy, line = shapely.get_coordinates(lines, return_index=True)
            levels = levels[is_kept][owners]
            z, is_index = (levels * step).round(6), levels % self.index_every == 0
            xyz = np.column_stack([(xy + 0.5) * (cell / frame.metres_per_unit), z[line]])
            ids = np.arange(count, count := count + len(z)) + 1
            fields = {"id": ids, "elevation": z, "index": is_index.astype(np.int32)}
            drawn_on = np.where(is_index, "contours_index", "contours")
            return Features(
                "contours", "LineString Z", _lines(xyz, line), fields, drawn_on=drawn_on
            )

        claimed.write((features(*batch) for batch in _whole_lines(parts)), frame.wkt)
        return Made(claimed.paths, {"contours": count}, f"Drew {counted(count, 'contour')}.")


@dataclass(frozen=True)
class Tracing:
    """The stage that gives a block's lines for each level, in cells from the origin."""

    cell: float
    interval: float
    min_length: float

    @property
    def needs(self) -> Needs:
        return Needs(terrain=_PAD * self.cell, cell=self.cell, finest=self.cell, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        """A block's lines run on to the first cells of the next, where they meet that one's."""
        first, end = block.extent(self.cell)
        steps = _smoothed(block.terrain(self.cell, _PAD).astype(float) / self.interval)
        # At the edge of a survey the triangles are slivers, along which lines would crowd.
        steps[ndimage.binary_dilation(np.isnan(steps))] = np.nan
        steps = trimmed(steps, _PAD - 1)[1:, 1:]
        if np.isnan(steps).all():
            return {"sizes": np.empty((0, 2), np.int64)}
        steps = np.where(
            np.abs(steps - steps.round()) < _OFF_LEVEL, steps.round() - _OFF_LEVEL, steps
        )
        x, y = (np.arange(*ends, dtype=float) for ends in zip(first, end + 1, strict=True))
        tracer = contourpy.contour_generator(
            x, y, steps.T, line_type="ChunkCombinedOffset", corner_mask=False
        )
        near = grown(block.box, 2 * self.cell)
        wet = shapely.union_all(block.water.within(near, self.cell / 4) if block.water else [])
        shapely.prepare(wet := shapely.transform(wet, lambda xy: xy / self.cell - 0.5))
        found, sizes = {}, []
        for level in range(int(np.ceil(np.nanmin(steps))), int(np.floor(np.nanmax(steps))) + 1):
            [xy], [ends] = cast(Any, tracer.lines(level))
            if xy is not None:
                lines = _lines(xy, np.repeat(np.arange(len(ends) - 1), np.diff(ends)))
                is_wet = shapely.intersects(wet, lines)
                lines = np.append(lines[~is_wet], shapely.get_parts(lines[is_wet] - wet))
                is_short = shapely.length(lines) * self.cell < self.min_length
                lines = lines[~(is_short & shapely.is_closed(lines) | shapely.is_empty(lines))]
                found[f"xy {level}"] = shapely.get_coordinates(lines)
                found[f"counts {level}"] = shapely.get_num_points(lines)
                sizes.append((level, len(found[f"xy {level}"])))
        return {**found, "sizes": np.array(sizes, np.int64).reshape(-1, 2)}


def _smoothed(steps: np.ndarray) -> np.ndarray:
    """A surface in intervals, made as smooth as the leeway allows."""
    known, smooth = ~np.isnan(steps), steps
    for sigma in _SMOOTHING:
        smooth = _blurred(smooth, sigma) if known.all() else _blurred_to_edges(smooth, known, sigma)
        smooth = np.clip(smooth, steps - _LEEWAY, steps + _LEEWAY)
    return smooth


def _blurred(values: np.ndarray, sigma: float) -> np.ndarray:
    return np.asarray(ndimage.gaussian_filter(np.nan_to_num(values), sigma, truncate=3))


def _blurred_to_edges(values: np.ndarray, known: np.ndarray, sigma: float) -> np.ndarray:
    """Beside a gap, the mean of the known cells is that of a place further in, so it is led back.

    Otherwise the contours of a slope would hook at the edge of the survey.
    """
    weights = np.fmax(_blurred(known * 1.0, sigma), 1e-9)
    mean = _blurred(values, sigma) / weights
    for slope, inward in zip(np.gradient(values), np.gradient(weights), strict=True):
        mean -= _blurred(slope, sigma) * sigma**2 * inward / weights**2
    return np.asarray(mean)


def _whole_lines(parts: Parts) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One or more batches of lines that are joined across blocks, with the level of each."""
    keys, sizes = defaultdict[int, list[str]](list), defaultdict[int, int](int)
    for key, part in zip(parts.keys.values(), parts.each("sizes"), strict=True):
        for level, size in part["sizes"].tolist():
            keys[level].append(key)
            sizes[level] += size
    levels = np.array(sorted(keys), np.int64)
    batches = np.cumsum([sizes[level] for level in levels]) // _BATCH
    for batch in np.split(levels, np.flatnonzero(np.diff(batches)) + 1):
        names = [f"{name} {level}" for level in batch for name in ("xy", "counts")]
        read = {key: parts.cache.get(key, *names) for key in {k for n in batch for k in keys[n]}}
        lines = [_joined([read[key] for key in keys[level]], level) for level in batch]
        yield np.concatenate([np.empty(0, object), *lines]), batch.repeat([*map(len, lines)])


def _joined(parts: Sequence[Arrays], level: int) -> np.ndarray:
    """One level's lines. Two blocks may differ in the last digits of the place where they meet."""
    xy, counts = (
        np.concatenate([p[f"{name} {level}"] for p in parts]) for name in ("xy", "counts")
    )
    ends = np.concatenate([counts.cumsum() - counts, counts.cumsum() - 1])
    ends = ends[(xy[ends] % 1 == 0).any(axis=1)]  # those on an edge between two cells
    edges = (np.floor(xy[ends]) + np.ceil(xy[ends])) @ [1, 1j]
    _, firsts, edge = np.unique(edges, return_index=True, return_inverse=True)
    xy[ends] = xy[ends[firsts[edge]]]
    pieces = shapely.multilinestrings(_lines(xy, np.repeat(np.arange(len(counts)), counts)))
    return np.asarray(shapely.get_parts(shapely.line_merge(pieces, directed=True)))


def _lines(corners: np.ndarray, line: np.ndarray) -> np.ndarray:
    return np.asarray(shapely.linestrings(corners, indices=line) if len(line) else [], object)
