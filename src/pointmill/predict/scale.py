"""The voxel size that a model uses for a file."""

from pointmill.datasets.census import density_up_to
from pointmill.formats.source import Source
from pointmill.tasks.segmentation.spec import SegmentationSpec


def spec_for(source: Source, spec: SegmentationSpec, threads: int) -> SegmentationSpec:
    """Training and prediction both choose here."""
    if spec.scales == 1:
        return spec
    return spec.at_density(density_up_to(1.01 / spec.voxel_size**2, source, threads))
