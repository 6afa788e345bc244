"""Float fields in the extra bytes of each record (ASPRS LAS 1.4 R15, section 4.3)."""

import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import laspy
import numpy as np
from laspy.vlrs.known import ExtraBytesStruct

from pointmill.formats.protocol import DamageError, Update

_DESCRIPTOR = struct.Struct("<2xBB32s156x")  # type, options, name
_UNDOCUMENTED, _FLOAT = 0, 9
# Bytes in one descriptor. laspy 2.7 takes the higher bits of this length for a scale and an offset.
_MOST_UNDOCUMENTED = 7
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
        cls, names: Collection[str], point_format: laspy.PointFormat, vlrs: Sequence[bytes]
    ) -> "Widening":
        """`vlrs` has the payload of each that describes extra bytes."""
        dtype = point_format.dtype()
        size = point_format.size
        starts = {}
        new = b""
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
        descriptors = _describe_all(point_format, b"".join(vlrs), names) + new
        if len(descriptors) > MOST_EXTRA_FIELDS * _DESCRIPTOR.size:
            raise DamageError("it has no room for another extra field")
        return cls(starts, size, descriptors)

    def apply(self, records: np.ndarray, update: Update) -> np.ndarray:
        """For N x size uint8 records."""
        if self.record_size > records.shape[1]:
            records = np.pad(records, [(0, 0), (0, self.record_size - records.shape[1])])
        for name, start in self.starts.items():
            records[:, start : start + 4] = update[name].astype("<f4")[:, None].view(np.uint8)
        return records


def _describe_all(point_format: laspy.PointFormat, given: bytes, new: Collection[str]) -> bytes:
    """A reader finds a new field only if every byte before it has a descriptor.

    Some tools spread theirs over several VLRs, of which laspy reads only the first.
    """
    taken = {*point_format.standard_dimension_names, *new}
    bare, kept = point_format.num_extra_bytes, b""
    with suppress(ValueError, laspy.LaspyException):  # from a faulty one on, none can be trusted
        for start in range(0, len(given), _DESCRIPTOR.size):
            field = ExtraBytesStruct.from_buffer_copy(given, start)
            if field.dtype().itemsize > bare or field.format_name() in taken:
                break
            bare -= field.dtype().itemsize
            kept += given[start : start + _DESCRIPTOR.size]
            taken.add(field.format_name())
    names = (name for part in count() if (name := f"{_UNNAMED}{part or ''}") not in taken)
    for start in range(0, bare, _MOST_UNDOCUMENTED):
        length = min(bare - start, _MOST_UNDOCUMENTED)
        kept += _DESCRIPTOR.pack(_UNDOCUMENTED, length, next(names).encode())
    return kept
