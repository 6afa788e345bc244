"""Average precision of boxes: KITTI's, and one that needs no camera."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pointmill.boxes import Boxes
from pointmill.formats.boxes.kitti import DONT_CARE, Objects
from pointmill.geometry.jit import kernel
from pointmill.geometry.overlap import paired_iou

DEFAULT_IOU = 0.5
OVERLAPS = {"3d": "3D", "bev": "Bird's-eye", "2d": "2D"}

_COUNTS, _EXCUSED, _OTHER = 0, 1, 2  # what a box is to the class and level being scored
_STEPS = 40
# The height in pixels that an object must exceed, and its most occlusion and truncation.
_LEVELS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
_ALIKE = {"car": "Van", "pedestrian": "Person_sitting"}
_CAR_IOU = 0.7


@dataclass(frozen=True)
class Curve:
    precision: np.ndarray  # at recalls of 0, 1/40 and so on to 1
    objects: int
    iou: float  # that a match must exceed

    @property
    def ap(self) -> float | None:
        return 100 * float(self.precision[1:].mean()) if self.objects else None

    @property
    def ap11(self) -> float | None:
        return 100 * float(self.precision[::4].mean()) if self.objects else None


Curves = dict[str, dict[str, dict[str, Curve]]]  # by class, kind of overlap and level


@dataclass(frozen=True)
class _Pairs:
    """Every true box with every found one of its frame, in the order of the true ones."""

    true: np.ndarray
    found: np.ndarray

    @classmethod
    def of(cls, true_counts: Sequence[int], found_counts: Sequence[int]) -> "_Pairs":
        partners = np.repeat(found_counts, true_counts)  # of each true box
        first_found = np.repeat(np.cumsum(found_counts) - found_counts, true_counts)
        first_pair = np.cumsum(partners) - partners
        true = np.arange(len(partners)).repeat(partners)
        return cls(true, first_found[true] + np.arange(len(true)) - first_pair[true])


def kitti_curves(
    truths: Sequence[Objects], results: Sequence[Objects], classes: Sequence[str], iou: float | None
) -> Curves:
    """By the rules of KITTI's development kit (Geiger et al., 2012)."""
    pairs = _Pairs.of([*map(len, truths)], [*map(len, results)])
    true, found = (
        Objects(np.concatenate([o.names for o in side]), np.concatenate([o.rows for o in side]))
        for side in (truths, results)
    )
    boxes, regions = found.boxes(), (true.names == DONT_CARE)[pairs.true]
    bev, solid = paired_iou(true.boxes().values[pairs.true], boxes.values[pairs.found])
    flat, covered = _outline_overlaps(true.outlines[pairs.true], found.outlines[pairs.found])
    true_height, height = (abs(o.outlines[:, 3] - o.outlines[:, 1]) for o in (true, found))

    def curve(name: str, overlaps: np.ndarray, level: tuple[float, float, float]) -> Curve:
        least_height, most_occlusion, most_truncation = level
        needed = iou or (_CAR_IOU if name.casefold() == "car" else DEFAULT_IOU)
        visible = (true.occlusion <= most_occlusion) & (true.truncation <= most_truncation)
        counts = (true.names == name) & visible & (true_height > least_height)
        alike = np.isin(true.names, [name, _ALIKE.get(name.casefold(), name)])
        wanted = np.select([counts, alike], [_COUNTS, _EXCUSED], _OTHER)
        small = height < least_height
        offered = np.select([small, found.names == name], [_EXCUSED, _COUNTS], _OTHER)
        blamed = offered == _COUNTS
        if overlaps is flat:  # DontCare regions have outlines only
            blamed[pairs.found[regions & (covered > needed)]] = False
        return _curve(pairs, overlaps, needed, wanted, offered, blamed, boxes.scores, _kittis_cuts)

    return {
        name: {
            kind: {title: curve(name, overlaps, level) for title, level in _LEVELS.items()}
            for kind, overlaps in {"3d": solid, "bev": bev, "2d": flat}.items()
        }
        for name in classes
    }


def plain_curves(
    truths: Sequence[Boxes], results: Sequence[Boxes], classes: Sequence[str], iou: float | None
) -> Curves:
    """There is one level, `all`. A find on a true box of no scored class is not held against it."""
    pairs = _Pairs.of([*map(len, truths)], [*map(len, results)])
    true, found = _joined(truths), _joined(results)
    bev, solid = paired_iou(true.values[pairs.true], found.values[pairs.found])

    def curve(name: str, overlaps: np.ndarray) -> dict[str, Curve]:
        wanted = np.select(
            [true.names == name, np.isin(true.names, classes)], [_COUNTS, _OTHER], _EXCUSED
        )
        blamed, needed = found.names == name, iou or DEFAULT_IOU
        offered = np.where(blamed, _COUNTS, _OTHER)
        return {
            "all": _curve(pairs, overlaps, needed, wanted, offered, blamed, found.scores, _cuts)
        }

    return {name: {"3d": curve(name, solid), "bev": curve(name, bev)} for name in classes}


def _joined(frames: Sequence[Boxes]) -> Boxes:
    return Boxes(
        np.concatenate([boxes.values for boxes in frames]),
        np.concatenate([boxes.names for boxes in frames]),
        np.concatenate([boxes.scores for boxes in frames]),
    )


def _curve(
    pairs: _Pairs,
    overlaps: np.ndarray,
    needed: float,
    wanted: np.ndarray,
    offered: np.ndarray,
    blamed: np.ndarray,
    scores: np.ndarray,
    cuts: Callable[[np.ndarray, int], Sequence[float]],
) -> Curve:
    """`wanted` has the role of each true box, and `offered` that of each found one.

    `blamed` marks the found boxes that are false unless they are matched.
    """
    near = (overlaps > needed) & (wanted[pairs.true] != _OTHER) & (offered[pairs.found] != _OTHER)
    true = pairs.true[near]
    found = pairs.found[near]
    objects = int((wanted == _COUNTS).sum())
    counting = (wanted[true] == _COUNTS) & (offered[found] == _COUNTS)

    def match(merit: np.ndarray, least: float) -> np.ndarray:
        chosen = np.zeros(len(true), bool)
        _match(true, found, merit, scores < least, chosen)
        return chosen

    hits = np.sort(scores[found[match(scores[found], -np.inf) & counting]])[::-1]
    merit = np.where(offered[found] == _COUNTS, overlaps[near], 0.0)
    precision = np.zeros(_STEPS + 1)
    for step, least in enumerate(cuts(hits, objects)[: _STEPS + 1]):
        chosen = match(merit, least)
        right = (chosen & counting).sum()
        wrong = (blamed & (scores >= least)).sum() - blamed[found[chosen]].sum()
        precision[step] = right / max(right + wrong, 1)
    return Curve(np.maximum.accumulate(precision[::-1])[::-1], objects, needed)


def _cuts(hits: np.ndarray, objects: int) -> list[float]:
    """The scores at which each recall is first reached."""
    ranks = np.maximum(np.ceil(np.arange(_STEPS + 1) * objects / _STEPS).astype(int) - 1, 0)
    return list(hits[ranks[ranks < len(hits)]])


def _kittis_cuts(hits: np.ndarray, objects: int) -> list[float]:
    """A hit serves for one recall only, so with 40 objects or fewer no result can reach 100."""
    cuts, recall = [], 0.0
    for rank, score in enumerate(hits.tolist(), 1):
        if rank == len(hits) or (rank + 1) / objects - recall >= recall - rank / objects:
            cuts.append(score)
            recall += 1 / _STEPS
    return cuts


def _outline_overlaps(true: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The IoU, and the share of the found outline that is covered."""
    sides = np.minimum(true[:, 2:], found[:, 2:]) - np.maximum(true[:, :2], found[:, :2])
    common = sides.clip(0).prod(axis=1)
    own, other = ((o[:, 2:] - o[:, :2]).prod(axis=1).clip(1e-12) for o in (found, true))
    return common / (own + other - common), common / own


@kernel
def _match(
    true: np.ndarray, found: np.ndarray, merit: np.ndarray, gone: np.ndarray, chosen: np.ndarray
) -> None:
    """Each true box in turn takes the first pair of the most merit whose find is still free."""
    best = -1
    for pair in range(len(true)):
        if not gone[found[pair]] and (best < 0 or merit[pair] > merit[best]):
            best = pair
        if best >= 0 and (pair + 1 == len(true) or true[pair + 1] != true[pair]):
            chosen[best], gone[found[best]], best = True, True, -1
