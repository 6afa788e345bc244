"""What is known of buildings, wires and water beforehand, as changes to logits in doubt.

The numbers were chosen for the built-in model. A model has them only if its spec says so, since
they would overrule what another has learnt from its user's labels.
"""

import numpy as np

from pointmill.config.classes import BUILDING, OTHER, PYLON, WIRE
from pointmill.geometry.context import box_sum
from pointmill.geometry.squares import grid_cells
from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.tiling import Patch

_LOWEST_ROOF, _TOO_LOW = 2.2, 3.0  # metres, and what a lower building loses in logits
_NO_BUILDING = -2.0  # the context network's logit, where it is sure
_MAY_BE_BUILDING, _GARAGE = -5.0, 3.0  # its logit likewise, and what a garage gains
_WIRE_HEIGHTS, _TOO_HIGH = (70, 150), (0, 4)  # metres, and what a wire loses at each
_FEWEST_WIRE, _UNSTRUNG = 10, 12.0  # points near a pylon, and what it loses without them
_SURE_WATER, _FEWEST_SURE = 1.0, 20  # a lead in logits, and the points that give a level
_WAVES, _LEAN = 0.1, 2.0  # metres, and logits
_CELL = 10.0  # metres. What is in the cells around a point's is near it.


def apply_priors(logits: np.ndarray, patch: Patch, spec: SegmentationSpec) -> None:
    """Refine the logits of a model that has a context network and a ground class, in place."""
    classes = spec.scheme
    if (building := classes.written_as(BUILDING)) is not None:
        doubt_low_buildings(logits, patch, building, classes.terrain)
        if (other := classes.written_as(OTHER)) is not None:
            favour_garages(logits, patch, building, other)
    if (wire := classes.written_as(WIRE)) is not None:
        doubt_high_wires(logits, patch, wire)
        if (pylon := classes.written_as(PYLON)) is not None:
            doubt_unstrung_pylons(logits, patch.xyz[: patch.core], pylon, wire)
    if len(classes.terrain) > 1:
        ground, water = classes.terrain[:2]
        if rows := spec.layout.features.get("intensity"):  # without which a yard looks like water
            logits[patch.fields[rows][-1, : patch.core] == 0, water] -= _LEAN
        level_water(logits, patch.xyz[: patch.core], ground, water)


def doubt_low_buildings(
    logits: np.ndarray, patch: Patch, building: int, terrain: list[int]
) -> None:
    """What is lower than a door, with no building around, is likelier a woodpile or a trailer.

    It never becomes terrain, since a roof that the context network took for that seems low too.
    """
    is_low = patch.heights[-1, : patch.core] < _LOWEST_ROOF
    is_low &= patch.odds[ODDS.index("building"), : patch.core] < _NO_BUILDING
    low = np.flatnonzero(is_low & (logits[:, building] > logits[:, terrain[0]]))
    others = np.delete(logits[low], [building, *terrain], axis=1).max(axis=1, initial=-np.inf)
    logits[low[others > logits[low][:, terrain].max(axis=1)], building] -= _TOO_LOW


def favour_garages(logits: np.ndarray, patch: Patch, building: int, other: int) -> None:
    """A box that is higher than a door is more often a garage than a container."""
    boxes = _won_by(logits, other)
    boxes = boxes[patch.heights[-1, boxes] >= _LOWEST_ROOF]
    boxes = boxes[patch.odds[ODDS.index("building"), boxes] > _MAY_BE_BUILDING]
    is_second = np.delete(logits[boxes], other, axis=1).max(axis=1) == logits[boxes, building]
    logits[boxes[is_second], building] += _GARAGE


def doubt_high_wires(logits: np.ndarray, patch: Patch, wire: int) -> None:
    """Few wires hang higher than a pylon. To the network, all such heights look alike."""
    heights = patch.heights[-1, : patch.core]
    high = np.flatnonzero(heights > _WIRE_HEIGHTS[0])
    logits[high, wire] -= np.interp(heights[high], _WIRE_HEIGHTS, _TOO_HIGH)


def doubt_unstrung_pylons(logits: np.ndarray, xyz: np.ndarray, pylon: int, wire: int) -> None:
    """With no wire near it, a pylon is likelier a tower, a mast or a slim tree."""
    if len(pylons := _won_by(logits, pylon)):
        cell, shape = grid_cells(xyz, _CELL)
        wires = _sums_around(cell[_won_by(logits, wire)], shape)
        logits[pylons[wires[cell[pylons]] < _FEWEST_WIRE], pylon] -= _UNSTRUNG


def level_water(logits: np.ndarray, xyz: np.ndarray, ground: int, water: int) -> None:
    """Lean towards water for terrain that is level with sure water near by."""
    wet = np.flatnonzero(logits[:, water] > logits[:, ground])
    others = np.delete(logits[wet], water, axis=1).max(axis=1)
    if len(sure := wet[logits[wet, water] - others > _SURE_WATER]) <= _FEWEST_SURE:
        return
    cell, shape = grid_cells(xyz, _CELL)
    counts, sums = (_sums_around(cell[sure], shape, own) for own in (None, xyz[sure, 2]))
    levels = np.where(counts > _FEWEST_SURE, sums / counts.clip(1), np.inf)
    evenness = 1 - np.abs(xyz[:, 2] - levels[cell]) / _WAVES
    even = np.flatnonzero(evenness > 0)
    even = even[np.isin(logits[even].argmax(axis=1), [ground, water])]
    logits[even, water] += _LEAN * evenness[even]


def _won_by(logits: np.ndarray, index: int) -> np.ndarray:
    """The points that get this class. Two of its rivals are enough to rule out most."""
    own = logits[:, index]
    likely = np.flatnonzero((own >= logits[:, 0]) & (own >= logits[:, 1]))
    return np.asarray(likely[logits[likely].argmax(axis=1) == index])


def _sums_around(
    cells: np.ndarray, shape: tuple[int, int], values: np.ndarray | None = None
) -> np.ndarray:
    """For each cell, the sum of the values in it and around it, or else their number."""
    sums = np.bincount(cells, values, np.prod(shape)).reshape(shape)
    return box_sum(np.pad(sums, 1), 1).ravel()
