"""`PointCloud`, the points and fields of a cloud in memory, and basic operations on it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from pointmill.crs import Crs
from pointmill.errors import PointmillError

NOISE_CODES = (7, 18)
# The fields that results may have.
CONFIDENCE, HEIGHT, INSTANCE = "class_confidence", "height_above_ground", "instance_id"
NEW_Z, ELEVATION = "z", "elevation"  # in an update, what replaces z; and the field for the old one
RESULT_FIELDS = ("classification", CONFIDENCE, HEIGHT, INSTANCE)
NO_LABEL = 255  # stands for a label that is negative or missing
FARTHEST = 1e12  # beyond this a coordinate is a no-data marker

_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio


@dataclass(frozen=True, eq=False)
class PointCloud:
    """A point cloud in memory: coordinates, per-point fields and a coordinate system.

    `xyz` is N x 3 float64 with z up. Each of `fields` has one row per point, and goes by its LAS
    name: `classification`, `intensity`, `return_number`, `number_of_returns`, `red`, `green`,
    `blue`, `withheld` and so on. `crs` has the units of a cloud that was read from a file; without
    them, coordinates are metres.
    """

    xyz: np.ndarray
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    crs: Crs = field(default_factory=Crs)

    def __post_init__(self) -> None:
        xyz = np.ascontiguousarray(self.xyz, np.float64)
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise PointmillError(f"xyz has shape {xyz.shape}. Give one row of x, y, z per point.")
        fields = {name: np.atleast_1d(values) for name, values in self.fields.items()}
        for name, values in fields.items():
            if len(values) != len(xyz):
                raise PointmillError(
                    f"Field {name!r} has {len(values)} values for {len(xyz)} points. "
                    "Give one value per point."
                )
        object.__setattr__(self, "xyz", xyz)
        object.__setattr__(self, "fields", fields)

    def __len__(self) -> int:
        return len(self.xyz)

    def __getitem__(self, points: slice | np.ndarray) -> "PointCloud":
        """The points that a slice, mask or index array picks."""
        fields = {name: values[points] for name, values in self.fields.items()}
        return PointCloud(self.xyz[points], fields, self.crs)

    def __repr__(self) -> str:
        return f"PointCloud({len(self):,} points, fields: {', '.join(self.fields) or 'none'})"


def scalar_field(cloud: PointCloud, name: str) -> np.ndarray:
    """A field as a flat array. It must hold one number per point."""
    values = cloud.fields[name]
    if values.size != len(cloud) or values.dtype.kind not in "biuf":
        raise PointmillError(f"Field {name!r} must hold one number per point.")
    return values.reshape(-1)


def class_codes(cloud: PointCloud, name: str = "classification") -> np.ndarray:
    """A field as uint8 codes; zeros if the cloud lacks it."""
    if name not in cloud.fields:
        return np.zeros(len(cloud), np.uint8)
    if (values := scalar_field(cloud, name)).dtype == np.uint8:
        return values
    with np.errstate(invalid="ignore"):
        values = np.where(values >= 0, values, np.uint8(NO_LABEL))
        codes = values.astype(np.uint8)
    if (wrong := codes != values).any():
        raise PointmillError(
            f"Field {name!r} holds {values[wrong][0]:g}, but class codes are whole numbers from 0 "
            "to 255. Renumber them, or rename the field."
        )
    return codes


def concatenate_clouds(chunks: Iterable[PointCloud]) -> PointCloud:
    """The concatenation of one or more clouds that have the same fields."""
    parts = list(chunks)
    fields = {name: np.concatenate([p.fields[name] for p in parts]) for name in parts[0].fields}
    return PointCloud(np.concatenate([part.xyz for part in parts]), fields, parts[0].crs)


def side_by_side(
    left: Iterator[PointCloud], right: Iterator[PointCloud]
) -> Iterator[tuple[PointCloud, PointCloud]]:
    """Pieces of equal length from two streams of equally many points."""
    rest = next(right)
    for chunk in left:
        while len(chunk):
            rest = rest or next(right)
            count = min(len(chunk), len(rest))
            yield chunk[:count], rest[:count]
            chunk, rest = chunk[count:], rest[count:]


def subsample(chunks: Iterable[PointCloud], fraction: float) -> Iterator[PointCloud]:
    """Subsample a stream of chunks to a fraction of its points, chosen by their indices alone.

    Steps of the golden ratio spread them evenly, where a stride would beat with the scan lines.
    """
    start = 0
    for chunk in chunks:
        indices = np.arange(start, start + len(chunk)).astype(np.uint32)
        yield chunk[np.flatnonzero(indices * np.uint32(_GOLDEN) < fraction * 2**32)]
        start += len(chunk)


def finite_points(xyz: np.ndarray) -> np.ndarray | slice:
    """An index of the points whose coordinates are finite, and are no no-data marker."""
    if not len(xyz) or max(xyz.max(), -xyz.min()) < FARTHEST:
        return slice(None)
    return np.asarray((np.abs(xyz) < FARTHEST).all(axis=1))
