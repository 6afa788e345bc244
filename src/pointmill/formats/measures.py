"""Point count, bounds and intensity range, measured for files whose header lacks them."""

from dataclasses import dataclass

import numpy as np

from pointmill.cloud import finite_points
from pointmill.formats.protocol import Reader
from pointmill.progress import log

_SLOW_SCAN = 5_000_000  # points
_LEICA_DARKEST = -2048
_WIDEST_DECIBELS = 100


@dataclass(frozen=True)
class Measures:
    """The point count, bounds and intensity range of a file."""

    count: int
    bounds: np.ndarray  # 2 x 3, as stored
    darkest: float  # the least intensity, or 0 unless several values are negative
    brightest: float

    def positive(self, intensity: np.ndarray) -> np.ndarray:
        """Intensity on a scale that starts above 0, from Leica's signed one or from decibels.

        A lone negative value, such as -1 or -9999, marks a missing one, and stays.
        """
        if self.darkest == 0:
            return intensity
        values = intensity.astype(np.float32)
        if max(-self.darkest, self.brightest) <= _WIDEST_DECIBELS:
            return np.asarray(10 ** (values / 10))
        return values + (1 - min(self.darkest, _LEICA_DARKEST))


def measure(reader: Reader) -> Measures:
    """Measure a file in one pass over its points."""
    count, bounds = 0, np.full((2, 3), np.nan)
    negatives, brightest = set[float](), 0.0
    for cloud in reader.chunks(["intensity"], 1):
        if count <= _SLOW_SCAN < count + len(cloud):
            log.info("Measuring %s, whose header does not give its extent", reader.name)
        count += len(cloud)
        if len(xyz := cloud.xyz[finite_points(cloud.xyz)]):
            bounds[0] = np.fmin(bounds[0], [axis.min() for axis in xyz.T])
            bounds[1] = np.fmax(bounds[1], [axis.max() for axis in xyz.T])
        intensity = cloud.fields.get("intensity")
        if intensity is not None and intensity.dtype.kind in "if":
            intensity = intensity[np.isfinite(intensity)]
            brightest = max(brightest, float(intensity.max(initial=0)))
            negatives.update(np.unique(intensity[intensity < 0])[:3].tolist())
    return Measures(count, bounds, _darkest(sorted(negatives)), brightest)


def _darkest(negatives: list[float]) -> float:
    """The least of the sorted negative intensities, or 0 if they only mark missing values."""
    if len(negatives) > 1 and negatives[0] < _LEICA_DARKEST <= negatives[1]:
        negatives = negatives[1:]  # a marker such as -9999, beside a signed scale
    return float(negatives[0]) if len(negatives) > 1 else 0.0
