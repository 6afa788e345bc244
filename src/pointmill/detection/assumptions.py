"""The check that a scan is in metres from its sensor, with z up."""

import numpy as np

from pointmill.detection.spec import DetectionSpec
from pointmill.errors import AssumptionError
from pointmill.formats.source import Hints
from pointmill.progress import log

_FEWEST_POINTS, _POINTS_TRIED = 1000, 5000
_FEW, _NEARLY_ALL = 0.6, 0.85  # fractions of the points within the model's heights
_FAR_BELOW = 1.5  # metres under the model's range, which itself reaches under the ground


def require_plausible(scan: np.ndarray, spec: DetectionSpec, hints: Hints, name: str) -> None:
    """Refuse a scan that plainly contradicts what was assumed of its axes or units."""
    if not len(scan):
        return
    is_settled = bool(hints.units or hints.up)
    if not spec.within_range(scan).any():
        cause = f"{name} has no point in the model's range, {list(spec.range)}."
        if not is_settled:
            raise AssumptionError(
                f"{cause} A scan must have its sensor at the origin. If it is not in metres with "
                "z up, give --units or --up."
            )
        log.warning("%s So it has no boxes.", cause)
    if len(scan) < _FEWEST_POINTS:
        return
    xyz = scan[:: len(scan) // _POINTS_TRIED + 1, :3]
    bottom, top = spec.range[2::3]
    heights = np.hstack([xyz, -xyz])  # along each of the six axes
    fractions = ((heights >= bottom) & (heights < top)).mean(axis=0)
    if not hints.up and fractions[2] < _FEW and fractions.max() >= _NEARLY_ALL:
        raise AssumptionError(
            f"{name}: z does not seem to point up, since only {fractions[2]:.0%} of its points are "
            f"at the model's heights, {bottom:g} to {top:g} m. Name the upward axis with --up."
        )
    if not is_settled and np.quantile(xyz[:, 2], 0.25) < bottom - _FAR_BELOW:
        raise AssumptionError(
            f"{name}: it does not seem to be in metres with z up, since much of it lies far below "
            f"the model's heights, {bottom:g} to {top:g} m. Give --units or --up."
        )
