"""Float fields in the extra bytes of each record (ASPRS LAS 1.4 R15, section 4.3)."""

import struct
from collections.abc import Collection
from dataclasses import dataclass

import laspy
import numpy as np

from pointmill.formats.protocol import DamageError, Update

_DESCRIPTOR = struct.Struct("<2xBB32s156x")  # type, options, name
_UNDOCUMENTED, _FLOAT = 0, 9
_MOST_UNDOCUMENTED = 255  # bytes in one descriptor
_UNNAMED = "ExtraBytes"  # laspy's name for bytes that no descriptor covers

MOST_EXTRA_FIELDS = 0xFFFF // _DESCRIPTOR.size


@dataclass(frozen=True)
class Widening:
    """Where float fields go: over those of their name, or else at the end of the record."""

    starts: dict[str, int]
    record_size: int
    descriptors: bytes | None  # the whole payload of the VLR, if any field is new

    @classmethod
    def plan(
        cls, names: Collection[str], point_format: laspy.PointFormat, described: bytes
    ) -> "Widening":
        dtype, size, starts, new = point_format.dtype(), point_format.size, {}, b""
        for name in names:
            if name not in dtype.names:
                starts[name], size = size, size + 4
                new += _DESCRIPTOR.pack(_FLOAT, 0, name.encode())
            elif dtype[name] == np.float32 and not point_format.dimension_by_name(name).is_scaled:
                starts[name] = dtype.fields[name][1]
            else:
                raise DamageError(f"it has a field {name} already, of another type than float")
        if not new:
            return cls(starts, size, None)
        fields = list(point_format.extra_dimensions)
        covered = len(fields) - sum(field.name == _UNNAMED for field in fields[-1:])
        described = described[: max(covered, 0) * _DESCRIPTOR.size]
        bare = sum(field.num_bits // 8 for field in fields[covered:])
        for part, start in enumerate(range(0, bare, _MOST_UNDOCUMENTED)):
            name = _UNNAMED + (str(part) if part else "")
            length = min(bare - start, _MOST_UNDOCUMENTED)
            described += _DESCRIPTOR.pack(_UNDOCUMENTED, length, name.encode())
        if len(described + new) > MOST_EXTRA_FIELDS * _DESCRIPTOR.size:
            raise DamageError("it has no room for another extra field")
        return cls(starts, size, described + new)

    def apply(self, records: np.ndarray, update: Update) -> np.ndarray:
        """For N x size uint8 records."""
        if self.record_size > records.shape[1]:
            records = np.pad(records, [(0, 0), (0, self.record_size - records.shape[1])])
        for name, start in self.starts.items():
            records[:, start : start + 4] = update[name].astype("<f4")[:, None].view(np.uint8)
        return records
