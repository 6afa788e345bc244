"""How a LAS file stores its points, one layout for several files, and headers for new ones."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO, NamedTuple

import laspy
import numpy as np
from laspy.vlrs.known import ExtraBytesStruct

from pointmill.errors import FormatError
from pointmill.formats.las import laz
from pointmill.formats.las.container import (
    EVLR,
    EXTRA_BYTES,
    LASZIP,
    VLR,
    Container,
    describe_all,
    descriptors,
)
from pointmill.formats.las.georeference import crs_records

VERSIONS = {"1.2": 2, "1.3": 3, "1.4": 4}  # that can be asked for
STANDARD_TIME, WKT_RULES = 0x01, 0x10  # bits of the encoding

_ENCODING, _MINOR, _START = 6, 25, 94  # offsets into the header
_WAVEFORM_BITS, _HEADER_SIZES = 0x06, {3: 235, 4: 375}
_DESCRIPTOR, _EXTREMES = 192, 0x06  # its bytes; and the bits that say it has a least and a greatest
_OF_ONE_FILE = b"copc", b"LAStools", b"entwine"  # the owners of indexes, which no longer hold
_WAVEFORMS = b"LASF_Spec", 65535
_FINEST_NEW, _REACH = 1e-4, 2**31 - 2**24  # for a scale that no file has; and a stored coordinate

Triple = tuple[float, float, float]


class Vlr(NamedTuple):
    key: tuple[bytes, int]
    description: bytes
    payload: bytes


@dataclass(frozen=True)
class Layout:
    """All of a LAS file but its points, its compression and what its header says of those."""

    start: bytes  # of the header, up to its date
    format_id: int
    extra: tuple[bytes, ...]  # a descriptor for each field in the extra bytes
    scales: Triple
    offsets: Triple
    vlrs: tuple[Vlr, ...] = ()
    evlrs: tuple[Vlr, ...] = ()

    @classmethod
    def read(cls, container: Container, header: laspy.LasHeader, stream: BinaryIO) -> "Layout":
        def is_kept(key: tuple[bytes, int]) -> bool:
            return key[0] not in _OF_ONE_FILE and key not in (LASZIP, EXTRA_BYTES, _WAVEFORMS)

        def parsed(content: bytes, layout: struct.Struct, key: tuple[bytes, int]) -> Vlr:
            return Vlr(key, layout.unpack_from(content)[-1], content[layout.size :])

        head, evlrs = container.head, []
        vlrs = [parsed(head[r.start : r.end], VLR, r.key) for r in container.vlrs if is_kept(r.key)]
        for record in (own for own in container.evlrs if is_kept(own.key)):
            stream.seek(record.start)
            evlrs.append(parsed(stream.read(record.end - record.start), EVLR, record.key))
        fields = describe_all(header.point_format, b"".join(container.payloads(EXTRA_BYTES)), ())
        extra = tuple(fields[at : at + _DESCRIPTOR] for at in range(0, len(fields), _DESCRIPTOR))
        grid = _triple(header.scales), _triple(header.offsets)
        own = cls(head[:_START], header.point_format.id, extra, *grid, (*vlrs,), (*evlrs,))
        return own.with_encoding(own.encoding & ~_WAVEFORM_BITS)

    @classmethod
    def new(
        cls, format_id: int, extra: Sequence[bytes], scales: Triple, offsets: Triple
    ) -> "Layout":
        start = struct.pack("<4s20x2B32x32s4x", b"LASF", 1, 4, b"pointmill")
        return cls(start, format_id, tuple(extra), scales, offsets)

    @classmethod
    def shared(cls, layouts: Sequence["Layout"], bounds: np.ndarray) -> "Layout":
        """A layout with every field of these, whose points lie within the 2 x 3 `bounds`.

        No point has to move, unless 32 bits cannot hold them all at the finest of the scales.
        """
        first, formats = layouts[0], [own.point_format for own in layouts]
        if len(layouts) == 1:
            return first
        fields: dict[str, bytes] = {}
        for descriptor in dict.fromkeys(own for layout in layouts for own in layout.extra):
            name, plain = _field(descriptor).format_name(), _without_extremes(descriptor)
            if _storage(fields.setdefault(name, plain)) != _storage(plain):
                raise FormatError(
                    f"The files store their field {name} in different ways, so one tile cannot "
                    "hold their points. Cut them apart."
                )
        names = {name for own in formats for name in own.dimension_names}
        start = bytearray(first.start)
        start[_MINOR] = max(own.minor for own in layouts)
        if len({own.start[4:6] for own in layouts}) > 1:  # the number of a flight line
            start[4:6] = bytes(2)
        scales, offsets = (
            np.array([getattr(o, n) for o in layouts]) for n in ("scales", "offsets")
        )
        scale = np.abs(scales).min(axis=0)
        for axis in range(3):
            steps = np.r_[scales[:, axis], offsets[:, axis] - offsets[0, axis]]
            while not _are_whole(steps / scale[axis]) and scale[axis] > 1.5 * _FINEST_NEW:
                scale[axis] /= 10
        format_id = _format_with(names, any(own.id >= 6 for own in formats))
        changes = {"start": bytes(start), "format_id": format_id, "extra": (*fields.values(),)}
        return replace(first, **changes, scales=_triple(scale)).holding(bounds)  # type: ignore[arg-type]

    @property
    def minor(self) -> int:
        return self.start[_MINOR]

    @property
    def encoding(self) -> int:
        return self.start[_ENCODING]

    @cached_property
    def point_format(self) -> laspy.PointFormat:
        """The standard fields alone."""
        return laspy.PointFormat(self.format_id)

    @cached_property
    def places(self) -> dict[str, slice]:
        """The bytes of each extra field within a record."""
        places, at = {}, self.point_format.size
        for field in map(_field, self.extra):
            places[field.format_name()] = slice(at, at := at + field.dtype().itemsize)
        return places

    def type_of(self, name: str) -> np.dtype:
        """That of an extra field."""
        return next(own.dtype() for own in map(_field, self.extra) if own.format_name() == name)

    @property
    def size(self) -> int:
        return max([self.point_format.size, *(own.stop for own in self.places.values())])

    def __getstate__(self) -> dict[str, object]:
        return {name: own for name, own in vars(self).items() if name != "point_format"}

    def with_encoding(self, bits: int) -> "Layout":
        start = bytearray(self.start)
        start[_ENCODING] = bits
        return replace(self, start=bytes(start))

    def with_crs(self, wkt: str) -> "Layout":
        records = crs_records(wkt, (1, self.minor))
        vlrs, evlrs = ([r for r in own if r.key not in records] for own in (self.vlrs, self.evlrs))
        vlrs += [Vlr(key, b"", payload) for key, payload in records.items() if payload]
        bits = self.encoding & ~WKT_RULES | WKT_RULES * (self.minor >= 4)
        return replace(self, vlrs=(*vlrs,), evlrs=(*evlrs,)).with_encoding(bits)

    def in_version(self, minor: int) -> "Layout":
        """The layout in LAS 1.`minor`, with a point format that the version brought."""
        names, extra = {*self.point_format.dimension_names}, self.extra
        if "wavepacket_index" in names and minor < 3:
            raise FormatError("LAS 1.2 has no point format with waveforms. Ask for 1.3 or 1.4.")
        if "nir" in names and minor < 4:
            extra += (descriptors([("nir", "<u2")]),)
        start, vlrs, evlrs = bytearray(self.start), self.vlrs, self.evlrs
        start[_MINOR], format_id = minor, _format_with(names, minor >= 4)
        if minor < 4:
            start[_ENCODING] &= STANDARD_TIME if minor < 3 else ~WKT_RULES
            vlrs, evlrs = (*vlrs, *(own for own in evlrs if len(own.payload) < 2**16)), ()
        start[_ENCODING] |= WKT_RULES * (minor >= 4)
        return Layout(bytes(start), format_id, extra, self.scales, self.offsets, vlrs, evlrs)

    def holding(self, bounds: np.ndarray) -> "Layout":
        """The layout with other offsets, or else coarser scales, if these bounds need them."""
        scales, offsets = np.array(self.scales), np.array(self.offsets)
        for axis, ends in enumerate(np.nan_to_num(bounds, posinf=0, neginf=0).T):
            if np.abs(ends - offsets[axis]).max() > _REACH * scales[axis]:
                while np.ptp(ends) > 1.99 * _REACH * scales[axis]:
                    scales[axis] *= 10
                step = 10**5 * scales[axis]
                offsets[axis] += round((ends.mean() - offsets[axis]) / step) * step
        return replace(self, scales=_triple(scales), offsets=_triple(offsets))

    def has_grid_of(self, other: "Layout") -> bool:
        """Whether every place that the other can store is one that this can."""
        steps = np.array([other.scales, np.subtract(other.offsets, self.offsets)]) / self.scales
        return _are_whole(steps)

    @contextmanager
    def writing(self, out: BinaryIO, tally: "Tally", compressed: bool) -> Iterator[None]:
        """Write all but the points, which the block writes and counts in the tally."""
        records = {EXTRA_BYTES: b"".join(self.extra)}
        records[LASZIP] = laz.describe(self.point_format, self.size) if compressed else b""
        vlrs = [*self.vlrs, *(Vlr(key, b"", data) for key, data in records.items() if data)]
        size = _HEADER_SIZES.get(self.minor, 227)
        points_start = out.write(bytes(size) + _packed(vlrs, VLR))
        yield
        evlr_start = out.seek(0, 2) if self.evlrs else 0
        out.write(_packed(self.evlrs, EVLR))
        if tally.count >= 2**32 and self.minor < 4:
            raise FormatError("A file of that many points needs --las-version 1.4.")
        is_old = self.format_id < 6 and tally.count < 2**32
        counts = np.r_[tally.count, tally.returns[1:]]
        format_id = self.format_id | 0x80 * compressed
        head = self.start + struct.pack(
            "<HIIBH6I12dQQI16Q",
            *(size, points_start, len(vlrs), format_id, self.size),
            *(counts[:6] * is_old),
            *self.scales,
            *self.offsets,
            *tally.bounds(self)[::-1].T.ravel(),
            *(0, evlr_start, len(self.evlrs)),
            *counts,
        )
        out.seek(0)
        out.write(head[:size])


class Tally:
    """What a header states about the points, and their classes. `row` is all of it."""

    def __init__(self, row: np.ndarray | None = None) -> None:
        self.row = np.r_[[2**31] * 6, np.zeros(16 + 256, np.int64)] if row is None else row.copy()
        self._ends, self.returns, self.codes = np.split(self.row, [6, 22])  # greatest are negated

    @property
    def count(self) -> int:
        return int(self.returns.sum())

    def add(self, records: np.ndarray, format_id: int) -> None:
        if len(records):
            stored, is_old = stored_xyz(records).T.copy(), format_id < 6
            ends = np.r_[stored.min(axis=1), -stored.max(axis=1).astype(np.int64)]
            np.minimum(self._ends, ends, out=self._ends)
            self.returns += np.bincount(records[:, 14] & (7 if is_old else 15), minlength=16)
            self.codes += np.bincount(codes_of(records, format_id), minlength=256)

    def merge(self, other: "Tally") -> None:
        np.minimum(self._ends, other.row[:6], out=self._ends)
        self.row[6:] += other.row[6:]

    def bounds(self, layout: Layout) -> np.ndarray:
        stored = self._ends.reshape(2, 3) * [[1], [-1]] * bool(self.count)
        return np.sort(stored * layout.scales + layout.offsets, axis=0)


def stored_xyz(records: np.ndarray) -> np.ndarray:
    """A view of the N x 3 integer coordinates of N x size uint8 records."""
    return records[:, :12].view("<i4")


def codes_of(records: np.ndarray, format_id: int) -> np.ndarray:
    return records[:, 15] & 31 if format_id < 6 else records[:, laz.CLASS_BYTE]


def _format_with(names: set[str], is_new: bool) -> int:
    """The smallest point format that has these fields, of those since LAS 1.4 or of the others."""
    wanted = names & {"gps_time", "red", "wavepacket_index", *["nir"] * is_new}
    formats = map(laspy.PointFormat, range(6, 11) if is_new else range(6))
    return int(next(own.id for own in formats if wanted <= {*own.dimension_names}))


def _packed(records: Sequence[Vlr], layout: struct.Struct) -> bytes:
    return b"".join(layout.pack(0, *key, len(data), words) + data for key, words, data in records)


def _field(descriptor: bytes) -> ExtraBytesStruct:
    return ExtraBytesStruct.from_buffer_copy(descriptor)


def _without_extremes(descriptor: bytes) -> bytes:
    is_typed = descriptor[2] != 0  # or else the options are its length
    return descriptor[:3] + bytes([descriptor[3] & ~(_EXTREMES * is_typed)]) + descriptor[4:]


def _storage(descriptor: bytes) -> tuple[object, ...]:
    """The type, the scale and the offset of a field."""
    field = _field(descriptor)
    scale, offset = (field.scale, field.offset) if descriptor[2] else (None, None)
    return field.dtype(), 1 if scale is None else scale[0], 0 if offset is None else offset[0]


def _are_whole(steps: np.ndarray) -> bool:
    return bool((np.abs(steps - np.rint(steps)) < 1e-3).all())


def _triple(values: np.ndarray) -> Triple:
    x, y, z = values.tolist()
    return x, y, z
