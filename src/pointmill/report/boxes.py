"""What a report shows of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pointmill.boxes import Boxes
from pointmill.metrics.precision import OVERLAPS, Curves
from pointmill.pictures.birds_eye import birds_eye
from pointmill.pictures.colours import Colour, distinct_colour
from pointmill.report.charts import Chart, Line

_SIDE = 760  # pixels
_MOST_CHARTS = 24


@dataclass(frozen=True)
class Scene:
    name: str
    xyz: np.ndarray
    true: Boxes
    found: Boxes
    missed: int
    spurious: int


@dataclass(frozen=True)
class BoxFindings:
    TEMPLATE: ClassVar[str] = "boxes.html"

    curves: Curves
    frames: int
    worst: Sequence[Scene]
    least_score: float  # of the boxes in those
    failed: Sequence[str] = ()

    @property
    def colours(self) -> dict[str, Colour]:
        return {name: distinct_colour(number) for number, name in enumerate(self.curves)}

    def content(self) -> dict[str, Any]:
        charts = [chart for name in self.curves if (chart := self._chart(name)).lines]
        return {
            "overlaps": OVERLAPS,
            "charts": charts[:_MOST_CHARTS],
            "views": [
                (scene, birds_eye(scene.xyz, scene.found, list(self.curves), scene.true, _SIDE))
                for scene in self.worst
            ],
        }

    def _chart(self, name: str) -> Chart:
        """A line for each of KITTI's levels or, with none, for each kind of overlap."""
        curves = self.curves[name]["3d"]
        if len(curves) == 1:
            curves = {OVERLAPS[kind]: levels["all"] for kind, levels in self.curves[name].items()}
        else:
            curves = {f"3D, {level}": curve for level, curve in curves.items()}
        lines = []
        for number, (title, curve) in enumerate(curves.items()):
            if curve.objects:
                recall = np.linspace(0, 1, len(curve.precision))
                points = 100 * np.column_stack([recall, curve.precision])
                lines.append(Line(f"{title}: AP {curve.ap:.1f}", distinct_colour(number), points))
        return Chart(name, lines, ("Recall, %", "Precision, %"), percent=True)
