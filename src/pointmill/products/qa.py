"""The delivery check: density, voids, faults in the ground, doubts and checkpoint errors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from scipy import ndimage

from pointmill.cloud import CONFIDENCE
from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays, cache_key
from pointmill.collection.codes import COPY, REAL, UNSURE, Role, selecting
from pointmill.collection.run import Needs, Parts
from pointmill.collection.targets import names_folder
from pointmill.config.classes import GROUND, WATER
from pointmill.errors import PointmillError
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from pointmill.formats.source import ReadOptions
from pointmill.geometry.grids import trimmed
from pointmill.geometry.shapes import joined, packed, scaled, touching, unpacked
from pointmill.outputs import Output
from pointmill.products import vectors
from pointmill.products.checkpoints import Checkpoints, read_checkpoints
from pointmill.products.findings import CELL, KINDS, Findings, Issue, Overview
from pointmill.products.product import Made, Names, Product, Target, option
from pointmill.products.run import ProductRun
from pointmill.progress import counted, log
from pointmill.visualization.report import Page

_PAD = 32  # cells
# A point is a fault if it stands so many metres beyond all the terrain on a ring of so many cells.
_RINGS = {2: 0.5, 6: 2.0}
_VOID_SPACINGS, _NARROWEST_VOID, _WIDEST_FILTER = 4, 3, 15  # as in USGS's specification; cells
_SMALLEST_AREA = 25.0  # square metres, of a void or of a doubtful place
_UNSURE_WINDOW, _UNSURE_FRACTION = 5, 0.4  # cells; of the points in them
_OUTLINE_WINDOW = 9  # cells; the surveyed outline may lie up to 4 m beyond the last points
_OVERVIEW_CELLS = 1000


@dataclass(frozen=True)
class _Claimed:
    page: Output
    layer: LayerOutput | None
    points: Checkpoints


class Qa(Product):
    """Check a delivery with no reference labels, and write the findings as one HTML page."""

    TARGET = Target("report", "FILE", "The HTML page to write.")
    CONFIDENCE = True

    checkpoints: Path | None = option(None, "FILE", "A table of surveyed ground heights.")
    checkpoint_columns: Names | None = option(
        None, "NAME,...", "The columns of that table, as in id,y,x,z."
    )
    issues: Path | None = option(None, "FILE", "A layer for the doubtful places, such as a .gpkg.")

    @classmethod
    def in_delivery(cls, name: str) -> Mapping[str, tuple[str, Mapping[str, Any]]]:
        return {name: ("check.html", {"issues": Path("issues.gpkg")})}

    def claim(self, run: ProductRun, out: Path) -> _Claimed:
        if names_folder(out):
            raise PointmillError(f"{out}: the report is one file. Give a name that ends in .html.")
        points = Checkpoints([], np.empty((0, 3)))
        if self.checkpoints:
            run.guard.protect(self.checkpoints)
            boxes = [file.claimed_bounds[:, :2] for file in run.files.values() if file.count]
            columns = ReadOptions.of(columns=self.checkpoint_columns).columns
            points = read_checkpoints(self.checkpoints, columns, run.frame, boxes)
        page = run.claim(out, "the report")
        layer = run.claim_layers(self.issues, "issues") if self.issues else None
        return _Claimed(page, layer, points)

    def stage(self, run: ProductRun, claimed: _Claimed) -> "Check":
        void = math.ceil(_VOID_SPACINGS / math.sqrt(run.survey.density) / CELL)
        span, places = np.ptp(run.survey.bounds, axis=0).max(), claimed.points.xyz[:, :2]
        shrink = math.ceil(max(span, 1) / CELL / _OVERVIEW_CELLS)
        void = min(max(void, _NARROWEST_VOID), _WIDEST_FILTER) | 1
        return Check(void, shrink, (GROUND, *run.options.codes.terrain), places, cache_key(places))

    def foreseen_needs(self, run: ProductRun, claimed: _Claimed) -> Needs:
        return Needs(terrain=0, cell=CELL)

    def write(self, run: ProductRun, claimed: _Claimed, parts: Parts) -> Made:
        findings = _gather(run, self.stage(run, claimed), parts, claimed.points)
        if self.checkpoints:
            claimed.points.require_right_column(findings.terrain, self.checkpoints)
        if self.checkpoints and (outside := findings.uncovered):
            listed = counted(len(outside), "checkpoint"), ", ".join(outside[:5])
            log.warning("%s: no terrain lies under %s: %s", self.checkpoints, *listed)
        subject = f"{counted(len(findings.files), 'file')} in {run.frame}."
        table = self.checkpoints and self.checkpoints.name
        settings = {"files": list(findings.files), "checkpoints": table}
        Page(claimed.page, "Delivery check", subject, settings).write(findings)
        if claimed.layer:
            claimed.layer.write([_as_features(findings)], run.frame.wkt)
        written = [claimed.page.path, *(claimed.layer.paths if claimed.layer else ())]
        return Made(written, findings.to_dict(), findings.sentence())


@dataclass(frozen=True)
class Check:
    """The stage that gives a block's counts, faults and checkpoint heights, and a small map."""

    void_cells: int  # along the side of the smallest void
    shrink: int  # cells along the side of one cell of the overview
    ground_codes: Sequence[int]  # of the points that may be faults
    places: np.ndarray = field(repr=False)  # of the checkpoints
    digest: str  # of those

    needs = Needs(points=_PAD * CELL, terrain=_PAD * CELL, cell=CELL, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        ground, first = block.terrain(CELL, _PAD), block.extent(CELL)[0]
        points = block.rasterize(CELL, _PAD, selecting(*REAL)).count
        unsure = block.rasterize(CELL, _PAD, selecting(*REAL, having=UNSURE)).count
        water = block.rasterize(CELL, _PAD, selecting(Role.TERRAIN), codes=[WATER]).count
        with_strays = selecting(Role.TERRAIN, without=COPY)  # a product has none, but the files do
        top, bottom = (
            block.rasterize(CELL, _PAD, with_strays, s, self.ground_codes).top for s in (1, -1)
        )
        empty = ndimage.grey_opening(points == 0, self.void_cells, mode="constant")
        near = [
            ndimage.uniform_filter(own.astype(float), _UNSURE_WINDOW) for own in (unsure, points)
        ]
        doubted = (near[0] > _UNSURE_FRACTION * near[1] + 1e-6) & ~empty
        wet = trimmed(ndimage.maximum_filter(water, 2 * self.void_cells + 1) > 0, _PAD)
        known = ~np.isnan(ground)
        inside = ndimage.minimum_filter(block.is_surveyed(CELL, _PAD), _OUTLINE_WINDOW)
        maps = [
            points,
            ~empty & ((points > 0) | known),
            empty & known & inside,
            unsure,
            np.nan_to_num(ground),
            known,
        ]
        maps = [trimmed(own, _PAD) for own in maps]
        labels = ndimage.label(maps[2], np.ones((3, 3)))[0]
        voids, numbers = vectors.outlines(labels, first)
        overview = Overview.shrunk(np.array(maps, float), first, self.shrink)
        heights, own = np.full(len(self.places), np.nan), block.holds(self.places)
        heights[own] = block.terrain_at(self.places[own]) if own.any() else np.nan
        codes = (p.codes[block.holds(p.xyz) & (p.flags < COPY)] for p in block.points())
        return {
            **packed(voids, "voids"),
            **packed(vectors.outlines(trimmed(doubted, _PAD), first)[0], "unsure"),
            "wet": np.bincount(labels[wet], minlength=labels.max() + 1)[numbers] > 0,
            "spikes": _faults(top, ground, first),
            "pits": _faults(-bottom, -ground, first),
            "first": overview.first,
            "overview": overview.sums.astype(np.float32),
            "codes": np.sum([np.bincount(own, minlength=256) for own in codes], axis=0),
            "heights": heights,
        }


def _faults(top: np.ndarray, ground: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Rows of x, y and metres, for each patch of ground points that stands over all around it.

    A slope or the edge of a terrace has terrain as high on one side, so it is no fault.
    """
    excess, terrain = np.zeros_like(top), np.nan_to_num(ground, nan=np.inf)
    for radius, least in _RINGS.items():
        ring = np.pad(np.zeros((2 * radius - 1,) * 2, bool), 1, constant_values=True)
        over = top - ndimage.maximum_filter(terrain, footprint=ring, mode="constant", cval=np.inf)
        excess = np.fmax(excess, np.where(over > least, over, 0))
    labels, count = ndimage.label(ndimage.maximum_filter(excess, 3) > 0, np.ones((3, 3)))
    if not count:
        return np.empty((0, 3))
    cells = np.flatnonzero(excess)
    cells = cells[np.lexsort([-excess.flat[cells], labels.flat[cells]])]
    peaks = cells[np.unique(labels.flat[cells], return_index=True)[1]]
    peaks = peaks[np.pad(np.ones_like(trimmed(top, _PAD), bool), _PAD).flat[peaks]]
    xy = np.column_stack(np.unravel_index(peaks, top.shape)) - _PAD + first + 0.5
    return np.column_stack([xy * CELL, excess.flat[peaks]])


def _gather(run: ProductRun, check: Check, blocks: Parts, points: Checkpoints) -> Findings:
    parts, cell = list(blocks), check.shrink * CELL
    issues = [
        Issue(kind, shapely.Point(x, y), size)
        for kind, name in (("spike", "spikes"), ("pit", "pits"))
        for x, y, size in np.concatenate([part[name] for part in parts]).tolist()
    ]
    wet = np.concatenate([part["wet"] for part in parts])
    for name in ("voids", "unsure"):
        pieces = np.concatenate([unpacked(part, name) for part in parts])
        for members in touching(pieces := scaled(pieces, CELL)):
            shape = joined(pieces[members])
            kind = "unsure" if name == "unsure" else "water" if wet[members].any() else "void"
            issues += [Issue(kind, shape, shape.area)] if shape.area >= _SMALLEST_AREA else []
    issues.sort(key=lambda issue: (KINDS.index(issue.kind), -issue.size, issue.shape.bounds))
    overview = Overview.empty((run.survey.bounds // cell).astype(np.int64))
    for part in parts:
        overview.add(Overview(part["first"], part["overview"]))
    files, summaries = {}, run.survey.summaries
    for path, file in sorted(run.files.items(), key=lambda item: item[1].path.name):
        own = (
            overview.within((summaries[path].bounds // cell).astype(np.int64))
            if path in summaries
            else None
        )
        files[file.path.name] = (
            (summaries[path].points / own.density, own.density)
            if own and own.density
            else (0.0, None)
        )
    return Findings(
        frame=run.frame,
        files=files,
        overview=overview,
        overview_cell=cell,
        codes=np.sum([part["codes"] for part in parts], axis=0),
        issues=issues,
        void_side=check.void_cells * CELL,
        has_confidence=any(CONFIDENCE in file.fields for file in run.files.values()),
        checkpoints=points,
        terrain=reduce(np.fmax, (part["heights"] for part in parts)),
        failed=[own.error for own in run.catalog.outcomes.values() if own.error],
    )


def _as_features(findings: Findings) -> Features:
    """The doubtful places as polygons, the worst of each kind first. A point gets a small disc."""
    issues = [issue for issue in findings.issues if issue.kind != "water"]
    shapes = [i.shape.buffer(2 * CELL, 3) if i.shape.area == 0 else i.shape for i in issues]
    multiple = np.array([shapely.multipolygons(shapely.get_parts(s)) for s in shapes], object)
    fields = {
        "id": np.arange(1, len(issues) + 1),
        "kind": np.array([issue.kind for issue in issues], object),
        "size": np.array([issue.size for issue in issues], float).round(2),
        "note": np.array([issue.note for issue in issues], object),
    }
    shapes_in_units = scaled(multiple, 1 / findings.frame.metres_per_unit)
    return Features("issues", "MultiPolygon", shapes_in_units, fields)
