"""Judging each outline of a register by the points inside it, whatever their classes.

Pulses reach the ground where a building is gone, also between branches. Where it stands, the lowest
points make a smooth surface above the ground, also under a tree.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from pointmill.geometry.grids import closed, eroded
from pointmill.products.roofs.cells import CELL, Cells, filled

UNCHANGED, ALTERED, DEMOLISHED, UNSEEN, NEW = "unchanged", "altered", "demolished", "unseen", "new"
STATUSES = UNCHANGED, ALTERED, DEMOLISHED, UNSEEN  # of a registered outline

# In metres.
_LOWEST_ROOF = 1.6  # over most cars
_LOWEST_CLASSED = 0.3  # roof of class 6, as where one meets a hillside
_MARGIN = 0.4  # inside an outline, where walls and neighbours say nothing
_OVERHANG = 0.7  # half the width of the narrowest part that is no eave or balcony
_SMOOTH = 0.25

_LEAST_WING = 6.0  # square metres


class Evidence(NamedTuple):
    standing: np.ndarray  # the cells with a roof
    gone: np.ndarray  # and those with none; in the rest nothing can be seen
    cells: Cells  # with that roof, and with the ground under one that was classed as ground


def evidence(cells: Cells, shape: shapely.Geometry, found: shapely.Geometry) -> Evidence:
    """What the points show in and around an outline. `found` are the outlines of class 6 there."""
    core, has_points = cells.core(shape, _MARGIN), ~np.isnan(cells.low - cells.ground)
    if not (has_points & core).any():
        return Evidence(cells.inside(found), np.zeros_like(core), cells)
    ground = _ground_without_roof(cells, filled(cells.low, has_points)[0], cells.inside(shape))
    cells, (low, away) = replace(cells, ground=ground), filled(cells.low, has_points & core)
    is_seen, width = away <= max(1, 1.5 * cells.spacing), max(3, int(4 * cells.spacing / CELL) | 1)
    is_open = closed(low - cells.ground < _LOWEST_ROOF, width)
    floor = ndimage.grey_opening(low, width + 2)
    is_smooth = ndimage.uniform_filter((low - floor < _SMOOTH) * 1.0, width + 2) > 0.3
    roof = np.where(cells.roof - cells.ground > _LOWEST_CLASSED, cells.roof, np.nan)
    is_classed = cells.inside(found)
    if (has_roof := ~np.isnan(roof)).any():
        is_classed &= filled(roof, has_roof)[1] <= 3
    is_classed &= has_roof.any()
    is_hidden = is_seen & ~is_open & is_smooth & ~is_classed
    roof = np.where(is_hidden & np.isnan(roof), np.where(low - floor < _SMOOTH, low, np.nan), roof)
    return Evidence(
        is_classed | is_hidden, is_seen & is_open & ~is_classed, replace(cells, roof=roof)
    )


def status_of(seen: Evidence, shape: shapely.Geometry) -> str:
    core = seen.cells.core(shape, _MARGIN)
    standing, gone = seen.standing[core].mean(), seen.gone[core].mean()
    if standing + gone < 0.5:
        return UNSEEN
    if standing <= 0.2:
        return DEMOLISHED if gone >= 0.6 else UNSEEN
    wide = ~eroded(~eroded(seen.gone & core, 3), 3)
    has_lost = gone > 0.5 or (gone > 0.1 and wide.sum() * CELL**2 >= _LEAST_WING)
    return ALTERED if has_lost else UNCHANGED


def remainder(
    block: shapely.Geometry, registered: np.ndarray, least: float
) -> list[shapely.Polygon]:
    """The parts of a block that no registered outline has, but for the eaves around those."""
    if not len(registered):
        return [block]
    rest = block - shapely.union_all(shapely.buffer(registered, 0.01, join_style="mitre"))
    wide = rest.buffer(-_OVERHANG, join_style="mitre").buffer(_OVERHANG, join_style="mitre")
    return [
        own.simplify(0.02) for own in shapely.get_parts(wide & rest) if own.area >= max(least, 1)
    ]


def _ground_without_roof(cells: Cells, low: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The terrain, cut down to that around an outline if it rises in walls there."""
    away = ndimage.distance_transform_edt(~inside, CELL)
    around = cells.ground[(away >= 1.5) & ~np.isnan(cells.ground)]
    on_wall = ndimage.morphological_gradient(low, 5)[inside & ~eroded(inside, 3)] > _LOWEST_ROOF
    if not (len(around) and len(on_wall)) or on_wall.mean() < 0.5:
        return cells.ground
    level = np.quantile(around, 0.8)
    return np.where(cells.ground > level + _LOWEST_ROOF, np.median(around), cells.ground)
