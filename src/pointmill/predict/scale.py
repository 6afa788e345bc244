"""The voxel size that a model uses for a file."""

from collections.abc import Sequence

import numpy as np

from pointmill.datasets.census import density_up_to
from pointmill.formats.source import Source
from pointmill.tasks.segmentation.spec import SegmentationSpec


def spec_for(
    source: Source, spec: SegmentationSpec, threads: int, lines: Sequence[Source] = ()
) -> SegmentationSpec:
    """Training and prediction both choose here. Overlapping flight `lines` add to the density."""
    if spec.scales == 1:
        return spec
    enough = 1.01 / spec.voxel_size**2
    density, (low, high) = density_up_to(enough, source, threads), source.claimed_bounds[:, :2]
    for line in lines:
        if density < enough:
            first, last = line.claimed_bounds[:, :2]
            covered = ((np.minimum(high, last) - np.maximum(low, first)) / (high - low)).prod()
            density += covered * density_up_to(enough, line, threads)
    return spec.at_density(density)
