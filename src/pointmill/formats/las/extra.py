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
from pointmill.formats.records import as_stored

_DESCRIPTOR = struct.Struct("<2xBB32s156x")  # type, options, name
_UNDOCUMENTED, _FLOAT = 0, 9
# Bytes in one descriptor. laspy 2.7 takes the higher bits of this length for a scale and an offset.
_MOST_UNDOCUMENTED = 7
_UNNAMED = "ExtraBytes"  # laspy's name for bytes that no descriptor covers

MOST_EXTRA_FIELDS = 0xFFFF // _DESCRIPTOR.size


@dataclass(frozen=True)
class Place:
    """Where a field lies in a record, and how it is stored."""

    start: int
    dtype: str = "<f4"
    scale: float = 1.0
    offset: float = 0.0

    def stored(self, values: np.ndarray) -> np.ndarray:
        return as_stored(
            (values.astype(np.float64) - self.offset) / self.scale, np.dtype(self.dtype)
        )


@dataclass(frozen=True)
class Widening:
    """The layout of float fields to write: over those of their name, or else appended."""

    places: dict[str, Place]
    record_size: int
    descriptors: bytes | None  # the whole payload of the VLR, if any field is new

    @classmethod
    def plan(
        cls, names: Collection[str], point_format: laspy.PointFormat, vlrs: Sequence[bytes]
    ) -> "Widening":
        """Lay out these fields. `vlrs` has the payload of each extra bytes VLR."""
        dtype = point_format.dtype()
        size = point_format.size
        places = {}
        new = b""
        for name in names:
            if name not in dtype.names:
                places[name], size = Place(size), size + 4
                new += _DESCRIPTOR.pack(_FLOAT, 0, name.encode())
            elif dtype[name].shape:
                raise DamageError(f"it has a field {name} already, with several values a point")
            else:
                field = point_format.dimension_by_name(name)
                scale = 1.0 if field.scales is None else field.scales[0]
                offset = 0.0 if field.offsets is None else field.offsets[0]
                places[name] = Place(dtype.fields[name][1], dtype[name].str, scale or 1.0, offset)
        if not new:
            return cls(places, size, None)
        descriptors = _describe_all(point_format, b"".join(vlrs), names) + new
        if len(descriptors) > MOST_EXTRA_FIELDS * _DESCRIPTOR.size:
            raise DamageError("it has no room for another extra field")
        return cls(places, size, descriptors)

    def apply(self, records: np.ndarray, update: Update) -> np.ndarray:
        """Write the update's values into N x size uint8 records, widened if need be."""
        if self.record_size > records.shape[1]:
            records = np.pad(records, [(0, 0), (0, self.record_size - records.shape[1])])
        for name, place in self.places.items():
            data = place.stored(update[name])[:, None].view(np.uint8)
            records[:, place.start : place.start + data.shape[1]] = data
        return records


def _describe_all(point_format: laspy.PointFormat, given: bytes, new: Collection[str]) -> bytes:
    """Descriptors for all existing extra bytes, without which no reader finds a new field.

    Some tools spread theirs over several VLRs, of which laspy reads only the first.
    """
    taken = {*point_format.standard_dimension_names, *new}
    undescribed, kept = point_format.num_extra_bytes, b""
    with suppress(ValueError, laspy.LaspyException):  # from a faulty one on, none can be trusted
        for start in range(0, len(given), _DESCRIPTOR.size):
            field = ExtraBytesStruct.from_buffer_copy(given, start)
            if field.dtype().itemsize > undescribed or field.format_name() in taken:
                break
            undescribed -= field.dtype().itemsize
            kept += given[start : start + _DESCRIPTOR.size]
            taken.add(field.format_name())
    names = (name for part in count() if (name := f"{_UNNAMED}{part or ''}") not in taken)
    for start in range(0, undescribed, _MOST_UNDOCUMENTED):
        length = min(undescribed - start, _MOST_UNDOCUMENTED)
        kept += _DESCRIPTOR.pack(_UNDOCUMENTED, length, next(names).encode())
    return kept
