"""Whether a cloud is at all like those that an aerial model was trained on."""

import numpy as np

from pointmill.geometry.squares import group_by_square
from pointmill.tasks.segmentation.survey import Survey

_FEWEST_POINTS = 2_000  # to judge by
_CROWDED = 0.08  # the share of cells that holds half of the points; from the air it is over 0.15


def unfamiliar(survey: Survey) -> str | None:
    """What sets a loaded survey apart, as the end of a sentence about its file."""
    spec, points = survey.spec, len(survey.positions)
    if spec.sensor != "aerial" or points < _FEWEST_POINTS:
        return None
    counts = np.sort(group_by_square(survey.sample, survey.raster.cell).counts)[::-1]
    if np.searchsorted(counts.cumsum(), counts.sum() / 2) < _CROWDED * len(counts):
        return "looks like a scan from the ground, and the model is for aerial surveys"
    (least, most), density = spec.densities, (points + survey.borrowed) / survey.raster.area()
    if not least <= density <= most:
        return f"has {density:.3g} points per m², and the model is for {least:.2g} to {most:.0f}"
    return None
