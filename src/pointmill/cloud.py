"""Points in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pointmill.errors import PointmillError

NOISE_CODES = (7, 18)


@dataclass(frozen=True, eq=False)
class PointCloud:
    """`xyz` is N x 3 float64 with z up. Each of `fields` has one row per point.

    Fields go by their LAS names: `classification`, `intensity`, `return_number`,
    `number_of_returns`, `red`, `green`, `blue`, `withheld` and so on.
    """

    xyz: np.ndarray
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)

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
        return PointCloud(self.xyz[points], fields)

    def __repr__(self) -> str:
        return f"PointCloud({len(self):,} points, fields: {', '.join(self.fields) or 'none'})"


def numbers(cloud: PointCloud, name: str) -> np.ndarray:
    """A field that must be one number per point."""
    values = cloud.fields[name]
    if values.size != len(cloud) or values.dtype.kind not in "biuf":
        raise PointmillError(f"Field {name!r} must hold one number per point.")
    return values.reshape(-1)
