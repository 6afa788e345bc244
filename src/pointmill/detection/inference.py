"""From a scan to its boxes, on whatever runs the network."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from pointmill.boxes import Boxes, rotate_z, wrap_angle
from pointmill.detection.box_coder import Anchors, BoxCoder, Candidates, Centres, Matching, sigmoid
from pointmill.detection.features import MAPS, network_inputs
from pointmill.detection.lifting import Picture, pictures_of
from pointmill.detection.published.coders import PublishedAnchors, PublishedCentres
from pointmill.detection.roi import CORRECTIONS, closeup_inputs, corrected
from pointmill.detection.scans import COLUMNS, LAG, VELOCITY
from pointmill.detection.spec import DetectionSpec
from pointmill.formats.cameras import View
from pointmill.geometry.overlap import nms
from pointmill.geometry.pillars import Grid
from pointmill.runtime.tensors import Arrays

LEAST_SCORE = 0.05  # of a box that is worth a second look, or scoring

_MOVING, _FASTEST_REVERSING = 0.5, 2.5  # m/s
_NO_SCAN = np.zeros((0, COLUMNS), np.float32)


def coder_of(spec: DetectionSpec, matching: Matching = None) -> BoxCoder:
    rules = spec.network.conventions
    if spec.network.coding == "anchors":
        return PublishedAnchors(spec, rules, matching) if rules else Anchors(spec, matching)
    return PublishedCentres(spec, rules) if rules else Centres(spec)


class BoxInference:
    """Finds the boxes in a scan, with any function that runs the network.

    One graph holds both stages. A call for either gives the other next to nothing to do.
    """

    def __init__(self, spec: DetectionSpec, run: Callable[[Arrays], Arrays]) -> None:
        self.spec = spec
        self._run = run
        self._coder = coder_of(spec)
        self._idle = _idle_inputs(spec)

    def __call__(self, scan: np.ndarray, least_score: float, views: Iterable[View] = ()) -> Boxes:
        """The boxes of a scan that score `least_score` or more, the best first."""
        spec, network = self.spec, self.spec.network
        pictures = pictures_of(views, scan, network.cameras)
        if not len(scan := spec.taken(scan)):
            return Boxes.of([], [])
        inputs = self.inputs(scan, grid := spec.grid_over(scan), pictures)
        least = min(least_score, LEAST_SCORE) if network.refinements else least_score
        maps = self._run(inputs)[MAPS][0]
        values, classes, scores = self.peaks(maps, grid, least, inputs["canvas"][0])
        if network.refinements and len(values):
            for _ in range(network.refinements + bool(network.velocity)):  # that starts far off
                rois = closeup_inputs(scan, values, classes, spec)
                corrections = self._run(self._idle | rois)[CORRECTIONS].astype(float)
                values = corrected(values, corrections)
            scores = np.sqrt(scores * sigmoid(corrections[:, 7]))
            values, classes, scores = self._suppressed([(values, classes, scores)])
        axes = () if network.conventions else (0, 1)
        is_kept = (scores >= least_score) & spec.within_range(values, axes)
        boxes = Boxes.of(values[:, :7], spec.names[classes], scores)
        if network.velocity and scan[:, LAG].any():  # one sweep shows no motion
            boxes = _with_motion(boxes, values[:, VELOCITY], spec)
        return boxes[is_kept]

    def inputs(self, scan: np.ndarray, grid: Grid, pictures: Sequence[Picture] = ()) -> Arrays:
        return self._idle | network_inputs(scan, grid, self.spec, pictures)

    def varied_inputs(self, scan: np.ndarray, views: Iterable[View] = ()) -> list[Arrays]:
        """The inputs for a scan and for its nearer parts, whose canvases have other shapes."""
        distance = np.hypot(scan[:, 0], scan[:, 1])
        pictures = pictures_of(views, scan, self.spec.network.cameras)
        parts = (scan[distance <= limit] for limit in np.quantile(distance, [1, 0.995, 0.98]))
        return [self.inputs(part, self.spec.grid_over(part), pictures) for part in parts]

    def peaks(self, maps: np.ndarray, grid: Grid, least: float, canvas: np.ndarray) -> Candidates:
        """The first stage's boxes, with their classes and scores."""
        grid, flat = grid.coarser(self.spec.network.output_stride), maps.reshape(len(maps), -1)
        return self._suppressed(self._coder.candidates(flat, grid, least, canvas))

    def _suppressed(self, groups: Iterable[Candidates]) -> Candidates:
        network, parts = self.spec.network, []
        for group in groups:
            order = np.argsort(-group[2], kind="stable")
            kept = order[nms(group[0][order], network.nms_iou, network.most_boxes)]
            parts.append([own[kept] for own in group])
        values, classes, scores = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(-scores, kind="stable")
        return values[order], classes[order], scores[order]


def _with_motion(boxes: Boxes, velocities: np.ndarray, spec: DetectionSpec) -> Boxes:
    """The boxes with their velocities, and with the attributes that follow from those.

    Front and back often look alike, so one that seems to reverse fast is turned round.
    """
    values = boxes.values.copy()
    if not spec.network.conventions:
        ahead = rotate_z(velocities, -values[:, 6])[:, 0]
        values[:, 6] = wrap_angle(values[:, 6] + np.pi * (ahead < -_FASTEST_REVERSING))
    states, are_moving = spec.attributes, (np.hypot(*velocities.T) > _MOVING).tolist()
    attributes = [
        states[name][is_moving] if name in states else ""
        for name, is_moving in zip(boxes.names.tolist(), are_moving, strict=True)
    ]
    return replace(
        boxes, values=values, velocities=velocities, attributes=np.array(attributes, str)
    )


def _idle_inputs(spec: DetectionSpec) -> dict[str, np.ndarray]:
    side = 2 * spec.network.period * spec.network.pillar_size
    inputs = network_inputs(_NO_SCAN, spec.grid(0, 0, side, side), spec)
    if spec.network.refinements:
        inputs |= closeup_inputs(_NO_SCAN, spec.usual[:1], np.zeros(1, int), spec)
    return inputs
