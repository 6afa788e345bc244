"""The scores of nuScenes' detection benchmark (Caesar et al., 2020): mAP, five errors, and NDS.

Boxes are matched on the map, by the distance between their centres.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pointmill.boxes import Boxes, wrap_angle
from pointmill.formats.boxes.nuscenes import CLASSES, benchmark_names
from pointmill.geometry.jit import allocating_kernel
from pointmill.geometry.overlap import box_of_points

ERRORS = ("translation", "scale", "orientation", "velocity", "attribute")

# Metres from the vehicle within which a class is scored.
_RANGES = {"pedestrian": 40, "motorcycle": 40, "bicycle": 40, "traffic_cone": 30, "barrier": 30}
_OTHERS_RANGE = 50
_RACK, _IN_RACKS = "static_object.bicycle_rack", ("bicycle", "motorcycle")
_DISTANCES, _ERRORS_WITHIN = (0.5, 1.0, 2.0, 4.0), 2.0  # metres
_RECALLS = np.linspace(0, 1, 101)
_FIRST_RECALL, _LEAST_PRECISION = 11, 0.1  # what lies below these does not count
_UNDEFINED = {"traffic_cone": ERRORS[2:], "barrier": ERRORS[3:]}


@dataclass(frozen=True, eq=False)
class MapFrame:
    """A keyframe on the map, with the benchmark's rules for which of its boxes are scored."""

    token: str  # of its sample
    pose: np.ndarray  # 4 x 4, from the lidar to the map
    vehicle: np.ndarray  # its x and y
    true: Boxes
    have_points: np.ndarray  # for each true box

    @property
    def counted(self) -> np.ndarray:
        """Which true boxes are scored."""
        return np.asarray(self.scores(self.true) & self.have_points)

    def scores(self, boxes: Boxes) -> np.ndarray:
        """Which boxes on the map are in range, and in no bicycle rack."""
        names, centres = benchmark_names(boxes.names), boxes.values[:, :3]
        distances = np.hypot(*(centres[:, :2] - self.vehicle).T)
        racks = self.true.values[self.true.names == _RACK]
        parked = np.isin(names, _IN_RACKS) & (box_of_points(centres, racks) >= 0)
        return np.asarray((distances < [_RANGES.get(n, _OTHERS_RANGE) for n in names]) & ~parked)


def on_the_map(boxes: Boxes, pose: np.ndarray) -> Boxes:
    """A scan's boxes on the map. The benchmark wants a velocity, so one with none is at rest."""
    return replace(boxes, velocities=np.nan_to_num(boxes.velocities)).moved(pose)


@dataclass(frozen=True)
class BenchmarkScores:
    """Each class's AP at four distances, from 0 to 1, and its errors where they are defined."""

    ap: dict[str, dict[float, float]]
    errors: dict[str, dict[str, float]]  # metres, 1 - IoU, radians, m/s and the share that is wrong
    objects: dict[str, int]

    @classmethod
    def of(cls, frames: Sequence[tuple[MapFrame, Boxes]]) -> "BenchmarkScores":
        """Score boxes on the map, which have the benchmark's names."""
        truths = [frame.true[frame.counted] for frame, _ in frames]
        results = [boxes[frame.scores(boxes)] for frame, boxes in frames]
        true, found = Boxes.joined(truths), Boxes.joined(results)
        true = replace(true, names=np.array(benchmark_names(true.names), str))
        true_frames, found_frames = (
            np.arange(len(frames)).repeat([*map(len, side)]) for side in (truths, results)
        )
        scores = cls({}, {}, {})
        for name in CLASSES:
            own, ranked = true.names == name, np.flatnonzero(found.names == name)
            ranked = ranked[np.argsort(found.scores[ranked], kind="stable")[::-1]]
            starts = np.searchsorted(true_frames[own], np.arange(len(frames) + 1))
            scores._add(name, true[own], found[ranked], starts, found_frames[ranked])
        return scores

    def class_ap(self, name: str) -> float:
        return float(np.mean([*self.ap[name].values()]))

    @property
    def map(self) -> float:
        return float(np.mean([*map(self.class_ap, CLASSES)]))

    @property
    def mean_errors(self) -> dict[str, float]:
        each = self.errors.values()
        return {kind: float(np.mean([own[kind] for own in each if kind in own])) for kind in ERRORS}

    @property
    def nds(self) -> float:
        return (5 * self.map + sum(max(1 - error, 0) for error in self.mean_errors.values())) / 10

    def to_dict(self) -> dict[str, Any]:
        classes = {
            name: {
                "ap": {str(distance): ap for distance, ap in self.ap[name].items()},
                "errors": self.errors[name],
                "objects": self.objects[name],
            }
            for name in CLASSES
        }
        whole = {"errors": self.mean_errors, "classes": classes}
        return {"nds": self.nds, "map": self.map, "nuscenes": whole}

    def _add(
        self, name: str, true: Boxes, found: Boxes, starts: np.ndarray, frames: np.ndarray
    ) -> None:
        """Score a class. `found` has the best first, and `starts` each frame's first true box."""
        kinds = [kind for kind in ERRORS if kind not in _UNDEFINED.get(name, ())]
        self.objects[name] = len(true)
        self.ap[name], self.errors[name] = dict.fromkeys(_DISTANCES, 0.0), dict.fromkeys(kinds, 1.0)
        for distance in _DISTANCES:
            partners = np.full(len(found), -1)
            _match_nearest(true.values, starts, found.values, frames, distance, partners)
            if not (is_hit := partners >= 0).any():
                continue
            hits = is_hit.cumsum()
            precision, confidence = (
                np.interp(_RECALLS, hits / len(true), values, right=0)[_FIRST_RECALL:]
                for values in (hits / np.arange(1, len(hits) + 1), found.scores)
            )
            above = (precision - _LEAST_PRECISION).clip(0) / (1 - _LEAST_PRECISION)
            self.ap[name][distance] = float(above.mean())
            if distance == _ERRORS_WITHIN and len(reached := np.trim_zeros(confidence, "b")):
                each = _errors(true[partners[is_hit]], found[is_hit], name)
                for kind in kinds:
                    rising = found.scores[is_hit][::-1], _running_mean(each[kind])[::-1]
                    self.errors[name][kind] = float(np.interp(reached, *rising).mean())


def _errors(true: Boxes, found: Boxes, name: str) -> dict[str, np.ndarray]:
    """The errors of each pair; NaN where the truth is unknown."""
    a, b = true.values, found.values
    common = np.minimum(a, b)[:, 3:6].prod(axis=1)
    each = (
        np.hypot(*(a - b).T[:2]),
        1 - common / (a[:, 3:6].prod(axis=1) + b[:, 3:6].prod(axis=1) - common),
        np.abs(wrap_angle(a[:, 6] - b[:, 6], np.pi if name == "barrier" else 2 * np.pi)),
        np.hypot(*(true.velocities - found.velocities).T),
        np.where(true.attributes == "", np.nan, true.attributes != found.attributes),
    )
    return dict(zip(ERRORS, each, strict=True))


def _running_mean(errors: np.ndarray) -> np.ndarray:
    known = (~np.isnan(errors)).cumsum()
    return np.nancumsum(errors) / known.clip(1) if known[-1] else np.ones(len(errors))


@allocating_kernel
def _match_nearest(
    true: np.ndarray,
    starts: np.ndarray,
    found: np.ndarray,
    frames: np.ndarray,
    distance: float,
    partners: np.ndarray,
) -> None:
    """Give each found box in turn the nearest true one of its frame that is still free."""
    is_taken = np.zeros(len(true), np.bool_)
    for i in range(len(found)):
        nearest = distance
        for j in range(starts[frames[i]], starts[frames[i] + 1]):
            own = np.hypot(found[i, 0] - true[j, 0], found[i, 1] - true[j, 1])
            if own < nearest and not is_taken[j]:
                nearest, partners[i] = own, j
        if partners[i] >= 0:
            is_taken[partners[i]] = True
