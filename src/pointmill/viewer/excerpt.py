"""Subsampling a file to as many points as a browser can show, and comparing their classes."""

from dataclasses import dataclass

import numpy as np

from pointmill.cloud import (
    CONFIDENCE,
    HEIGHT,
    NO_LABEL,
    PointCloud,
    class_codes,
    concatenate_clouds,
    finite_points,
    subsample,
)
from pointmill.config.classes import IGNORED, VEGETATION, VEGETATION_LAYERS, Classes
from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.progress import meter
from pointmill.threads import allowed_cores

RGB = ("red", "green", "blue")
SAME, DIFFERENT, UNCOMPARED = range(3)

_FIELDS = ("classification", "intensity", CONFIDENCE, HEIGHT, *RGB)
_SAME_PLACE = 0.02  # metres


@dataclass(frozen=True)
class Excerpt:
    """A subsample of a file, in metres. A reference file's codes are in the field `reference`."""

    name: str
    cloud: PointCloud
    total: int  # points in the file
    is_thinned: bool
    has_las_codes: bool = True

    @classmethod
    def read(cls, file: Source, most: int, reference: Source | None = None) -> "Excerpt":
        if reference:
            _require_comparable(file, reference)
        fraction = most / max(file.count, 1)
        cloud = _read_fraction(file, [name for name in _FIELDS if name in file.fields], fraction)
        if reference:
            other = _read_fraction(reference, ["classification"], fraction)
            if not np.allclose(cloud.xyz[:, :2], other.xyz[:, :2], 0, _SAME_PLACE, equal_nan=True):
                raise PointmillError(
                    f"{reference.name}: its points are not those of {file.name}. Give a reference "
                    "with the same points in the same order."
                )
            cloud = PointCloud(cloud.xyz, {**cloud.fields, "reference": class_codes(other)})
        if not len(cloud := cloud[finite_points(cloud.xyz)]):
            raise PointmillError(f"{file.name}: it has no points to show. Choose another file.")
        las = all(source.has_las_codes for source in (file, reference) if source)
        return cls(file.path.name, cloud, file.count, fraction < 1, las)

    @property
    def summary(self) -> str:
        if self.is_thinned:
            return f"Thinned to {len(self.cloud):,} of its {self.total:,} points."
        return f"All {len(self.cloud):,} points."

    def verdicts(self, classes: Classes | None) -> np.ndarray:
        """`SAME`, `DIFFERENT` or `UNCOMPARED` for each point, against the reference.

        With no `classes`, codes are compared, except those that mean no label.
        """
        shown, reference = class_codes(self.cloud), self.cloud.fields["reference"]
        table = classes.index_of_code if classes else np.arange(256)
        if not classes:
            table[NO_LABEL] = IGNORED
            if self.has_las_codes or shown.all():  # in other schemes, 0 may be a class
                table[0] = IGNORED
            layered = (np.isin(codes, VEGETATION_LAYERS[:-1]).any() for codes in (shown, reference))
            if self.has_las_codes and not all(layered):
                table[list(VEGETATION_LAYERS)] = VEGETATION  # one side has it in a single layer
        differs = table[shown] != table[reference]
        return np.select([table[reference] == IGNORED, differs], [UNCOMPARED, DIFFERENT], SAME)


def _require_comparable(file: Source, reference: Source) -> None:
    for source in (file, reference):
        if not source.label_field:
            raise PointmillError(
                f"{source.name}: it has no classes to compare. Name their field with --label-field."
            )
    if file.count != reference.count:
        raise PointmillError(
            f"{reference.name}: it has {reference.count:,} points, but {file.name} has "
            f"{file.count:,}. Give a reference with the same points in the same order."
        )


def _read_fraction(file: Source, fields: list[str], fraction: float) -> PointCloud:
    def counted(chunk: PointCloud) -> PointCloud:
        bar.advance(len(chunk))
        return chunk

    with meter("Reading", file.count, "points") as bar:
        return concatenate_clouds(
            subsample(map(counted, file.chunks(fields, allowed_cores())), fraction)
        )
