"""Found boxes beside true ones, and the scores that they add up to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from pointmill.boxes import Boxes
from pointmill.detection.average_precision import Curve, Curves, kitti_curves, plain_curves
from pointmill.detection.config import class_numbers
from pointmill.detection.datasets.frames import Frame
from pointmill.errors import PointmillError
from pointmill.formats.boxes.kitti import DONT_CARE, Objects
from pointmill.formats.boxes.plain import as_records
from pointmill.outputs import Output

Named = TypeVar("Named", Boxes, Objects)
Figures = dict[str, dict[str, dict[str, float | None]]]


@dataclass(frozen=True)
class FramePredictions:
    """At one frame. Both sides are as its camera has them, if it has one."""

    name: str
    true: Any
    found: Any

    @classmethod
    def at(cls, frame: Frame, found: Boxes) -> "FramePredictions":
        if frame.camera is not None:
            return cls(frame.name, frame.objects, frame.camera.objects(found))
        if frame.scored is None:
            return cls(frame.name, frame.boxes, found)
        # True boxes that are left out excuse a find. They come last, so as to take no other's.
        counts = frame.scored.true(frame.boxes)
        true = replace(frame.boxes, names=np.where(counts, frame.boxes.names, DONT_CARE))
        true = true[np.argsort(~counts, kind="stable")]
        return cls(frame.name, true, found[frame.scored.found(found)])

    def save(self, output: Output) -> None:
        if isinstance(self.found, Objects):
            text = self.found.text()
        else:
            scan = str(output.sources[0]) if output.sources else None
            text = json.dumps({"input_path": scan, "boxes": as_records(self.found)})
        with output.open() as stream:
            stream.write(text.encode())


@dataclass(frozen=True)
class BoxEvaluation:
    """`ap` is in percent, by class, then `3d`, `bev` or `2d`, then level; None with no objects."""

    curves: Curves
    frames: int
    failed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        attempts: Sequence[FramePredictions],
        classes: Mapping[str, list[str]],
        iou: float | None = None,
    ) -> "BoxEvaluation":
        if len({type(attempt.true) for attempt in attempts}) > 1:
            raise PointmillError("Frames with and without a camera cannot be scored together.")
        if isinstance(attempts[0].true, Objects) and _lack_outlines(attempts):
            attempts = [FramePredictions(a.name, a.true.boxes(), a.found.boxes()) for a in attempts]
        score: Any = kitti_curves if isinstance(attempts[0].true, Objects) else plain_curves
        true = [renamed(attempt.true, classes) for attempt in attempts]
        found = [renamed(attempt.found, classes) for attempt in attempts]
        return cls(score(true, found, list(classes), iou), len(attempts))

    @property
    def ap(self) -> Figures:
        """At 40 recalls."""
        return self._each("ap")

    @property
    def ap11(self) -> Figures:
        return self._each("ap11")

    @property
    def headlines(self) -> dict[str, Curve]:
        """Each class's curve in three dimensions, at KITTI's moderate level if there are levels."""
        levels = {name: kinds["3d"] for name, kinds in self.curves.items()}
        return {name: own.get("moderate") or own["all"] for name, own in levels.items()}

    def to_dict(self) -> dict[str, Any]:
        objects = {name: kinds["3d"] for name, kinds in self._each("objects").items()}
        ious = {name: curve.iou for name, curve in self.headlines.items()}
        figures = {"ap": self.ap, "ap11": self.ap11, "iou": ious, "objects": objects}
        return figures | {"frames": self.frames, "failed": self.failed}

    def _each(self, figure: str) -> Figures:
        return {
            name: {
                kind: {level: getattr(curve, figure) for level, curve in levels.items()}
                for kind, levels in kinds.items()
            }
            for name, kinds in self.curves.items()
        }


def _lack_outlines(attempts: Sequence[FramePredictions]) -> bool:
    """Data with no camera is often written in KITTI's format, with the same filler for each."""
    outlines = np.concatenate([attempt.true.outlines for attempt in attempts])
    return len(outlines) > 0 and bool((outlines[:, 3] == outlines[:, 1]).all())


def renamed(named: Named, classes: Mapping[str, list[str]]) -> Named:
    numbers = class_numbers(named.names, classes)
    return replace(named, names=np.where(numbers < 0, named.names, np.array([*classes])[numbers]))
