"""As much of a file as a browser can show."""

from dataclasses import dataclass

import numpy as np

from pointmill.cloud import (
    CONFIDENCE,
    HEIGHT,
    NO_LABEL,
    PointCloud,
    class_codes,
    finite_points,
    joined,
    thinned,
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
    """`cloud` is in metres. With a reference, it has that file's codes in the field `reference`."""

    name: str
    cloud: PointCloud
    total: int  # points in the file
    is_thinned: bool
    has_las_codes: bool = True

    @classmethod
    def read(cls, file: Source, most: int, reference: Source | None = None) -> "Excerpt":
        if reference:
            _require_comparable(file, reference)
        share = most / max(file.count, 1)
        cloud = _share_of(file, [name for name in _FIELDS if name in file.fields], share)
        if reference:
            other = _share_of(reference, ["classification"], share)
            if not np.allclose(cloud.xyz[:, :2], other.xyz[:, :2], 0, _SAME_PLACE, equal_nan=True):
                raise PointmillError(
                    f"{reference.name}: its points are not those of {file.name}. Give a reference "
                    "with the same points in the same order."
                )
            cloud = PointCloud(cloud.xyz, {**cloud.fields, "reference": class_codes(other)})
        if not len(cloud := cloud[finite_points(cloud.xyz)]):
            raise PointmillError(f"{file.name}: it has no points to show. Choose another file.")
        las = all(source.has_las_codes for source in (file, reference) if source)
        return cls(file.path.name, cloud, file.count, share < 1, las)

    @property
    def summary(self) -> str:
        if self.is_thinned:
            return f"Thinned to {len(self.cloud):,} of its {self.total:,} points."
        return f"All {len(self.cloud):,} points."

    def verdicts(self, classes: Classes | None) -> np.ndarray:
        """For each point. With no `classes` codes are compared, and those of no label are not."""
        own, other = class_codes(self.cloud), self.cloud.fields["reference"]
        table = classes.index_of_code if classes else np.arange(256)
        if not classes:
            table[NO_LABEL] = IGNORED
            if self.has_las_codes or own.all():  # in other schemes, 0 may be a class
                table[0] = IGNORED
            layered = (np.isin(codes, VEGETATION_LAYERS[:-1]).any() for codes in (own, other))
            if self.has_las_codes and not all(layered):
                table[list(VEGETATION_LAYERS)] = VEGETATION  # one side has it in a single layer
        differs = table[own] != table[other]
        return np.select([table[other] == IGNORED, differs], [UNCOMPARED, DIFFERENT], SAME)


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


def _share_of(file: Source, fields: list[str], share: float) -> PointCloud:
    def counted(chunk: PointCloud) -> PointCloud:
        bar.advance(len(chunk))
        return chunk

    with meter("Reading", file.count, "points") as bar:
        return joined(thinned(map(counted, file.chunks(fields, allowed_cores())), share))
