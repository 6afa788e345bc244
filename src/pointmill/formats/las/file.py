"""Reading a LAS or LAZ file in chunks, and writing it back with only its classes changed."""

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import FormatError, reading_path
from pointmill.formats.las import laz
from pointmill.formats.las.container import Container, DamageError
from pointmill.formats.las.create import check_suffix
from pointmill.formats.las.splice import CHANNEL_BITS, CODED_FROM, splice_classes
from pointmill.formats.protocol import CHUNK_POINTS, Reading
from pointmill.storage import Spill, atomic_file, stamp

_LARGEST_OLD_CODE = 31  # point formats 0 to 5 keep three flags in the class byte


class LasFile:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        self._stamp = stamp(self.path)
        with self._open() as stream, self._parsing():
            self._container = container = Container.read(stream)
            stream.seek(0)
            self._header = header = laspy.LasHeader.read_from(stream)
            self.count: int = header.point_count
            self._size: int = header.point_format.size
            self._laz = None
            if not (np.isfinite([*header.scales, *header.offsets]).all() and header.scales.all()):
                raise DamageError("its header has an impossible scale or offset")
            if header.are_points_compressed:
                self._laz = laz.Compression.read(stream, container, self.count, header.point_format)
            else:
                self._check_length()
        self.fields = tuple(header.point_format.dimension_names)[3:]
        self.claimed_bounds = np.array([header.mins, header.maxs])
        kind = "LAZ" if self._laz else "LAS"
        self.format = f"{kind} {header.version}, point format {header.point_format.id}"

    def crs(self) -> str | None:
        from pyproj.exceptions import CRSError  # slow to import, and seldom needed

        with self._open() as stream, self._parsing():
            header = laspy.LasHeader.read_from(stream, read_evlrs=True)
        try:
            crs = header.parse_crs()
        except CRSError:
            return "unreadable"
        return crs.name if crs else None

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        return (self._cloud(records, fields) for records in self._records(fields, threads))

    def reading(self, fields: Collection[str], threads: int) -> Reading:
        columns = self._columns_kept()
        kept = Spill(np.uint8, columns.stop - columns.start)

        def chunks() -> Iterator[PointCloud]:
            for records in self._records(fields if columns == CODED_FROM else None, threads):
                kept.append(records[:, columns])
                yield self._cloud(records, fields)

        return Reading(chunks(), partial(self._write, kept=kept, threads=threads))

    def scratch_bytes(self) -> int:
        columns = self._columns_kept()
        return self.count * (columns.stop - columns.start)

    def check_output(self, path: Path, codes: Collection[int]) -> None:
        check_suffix(path)
        if self._header.point_format.id < 6 and max(codes) > _LARGEST_OLD_CODE:
            raise FormatError(
                f"{self.path}: its point format {self._header.point_format.id} holds classes up "
                f"to {_LARGEST_OLD_CODE}, but the model writes {max(codes)}. Convert the file to "
                "LAS 1.4 with point format 6 or above, or train with lower class codes."
            )

    def _check_length(self) -> None:
        """A few spare bytes are padding. Whole spare records are points that would be missed."""
        room = self._container.points_limit - self._container.points_start
        held, spare = divmod(room, self._size)
        if held < self.count:
            raise DamageError(f"it is cut short, with {held:,} of its {self.count:,} points")
        if held > self.count and not (spare and self.count):
            raise DamageError(f"it holds {held:,} points, but its header counts {self.count:,}")

    def _with_one_channel(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """lazrs 0.8 does not give back the waveform fields of points from several channels."""
        channels: set[int] = set()
        for block in blocks:
            channels.update(np.unique(block[:, 15] & CHANNEL_BITS).tolist())
            if len(channels) > 1:
                raise FormatError(
                    f"{self.path}: waveforms from several scanner channels would be altered "
                    "between LAS and LAZ. Give the output the suffix of the input."
                )
            yield block

    def _columns_kept(self) -> slice:
        """The bytes of each record that writing needs and that would be slow to read again."""
        if self._laz is None:
            return slice(0, 0)
        return CODED_FROM if self._laz.layered else slice(0, self._size)

    def _chunk_counts(self) -> list[int]:
        """Layered files are cut between their compressed chunks, which splicing relies on."""
        if not (self._laz and self._laz.layered):
            starts = range(0, max(self.count, 1), CHUNK_POINTS)
            return [min(CHUNK_POINTS, self.count - start) for start in starts]
        counts = [0]
        for points, _ in self._laz.chunks:
            if points and counts[-1] >= CHUNK_POINTS:
                counts.append(0)
            counts[-1] += points
        return counts

    def _records(self, fields: Collection[str] | None, threads: int) -> Iterator[np.ndarray]:
        """N x size uint8 records, chunk by chunk. A file with no points gives one empty chunk."""
        blocks = (np.empty((count, self._size), np.uint8) for count in self._chunk_counts())
        with self._open() as stream, self._parsing():
            stream.seek(self._container.points_start)
            if self._laz and self.count:
                self._laz.check_layers(stream, self._header.point_format)
                yield from self._laz.decode(stream, blocks, fields, threads)
                return
            for block in blocks:
                if stream.readinto(block.reshape(-1)) < block.nbytes:  # type: ignore[attr-defined]
                    raise DamageError("it is cut short")
                yield block

    def _cloud(self, records: np.ndarray, fields: Collection[str]) -> PointCloud:
        header = self._header
        packed = records.reshape(-1).view(header.point_format.dtype())
        points = laspy.ScaleAwarePointRecord(
            packed, header.point_format, header.scales, header.offsets
        )
        xyz = np.empty((len(records), 3))
        for axis, name in enumerate("XYZ"):
            xyz[:, axis] = packed[name] * header.scales[axis] + header.offsets[axis]
        return PointCloud(xyz, {f: np.array(points[f]) for f in fields if f in self.fields})

    def _write(self, path: Path, classes: Iterator[np.ndarray], kept: Spill, threads: int) -> None:
        compress, point_format = path.suffix.lower() == ".laz", self._header.point_format
        start = self._container.points_start
        end = self._laz.end if self._laz else start + self.count * self._size
        counts = self._chunk_counts()
        remembered = map(kept.read, np.cumsum(counts) - counts, counts)
        with self._open() as source, self._naming_damage(), atomic_file(path) as out, laz.writing():
            if compress and self._laz and self._laz.layered:
                with self._container.copy(source, out, end, self._laz.description):
                    source.seek(start)
                    blocks = _with_classes(remembered, classes, column=2, mask=0xFF)
                    splice_classes(source, out, self._laz, point_format, blocks, threads)
                return
            whole = self._columns_kept() == slice(0, self._size)
            column, mask = (15, _LARGEST_OLD_CODE) if point_format.id < 6 else (16, 0xFF)
            blocks = _with_classes(
                remembered if whole else self._records(None, threads), classes, column, mask
            )
            if point_format.id >= 9 and (compress or self._laz):
                blocks = self._with_one_channel(blocks)
            description = laz.describe(point_format) if compress else None
            with self._container.copy(source, out, end, description):
                if description:
                    laz.encode(out, description, blocks, threads)
                else:
                    out.writelines(block.reshape(-1).data for block in blocks)

    def _open(self) -> BinaryIO:
        if stamp(self.path) != self._stamp:
            raise FormatError(f"{self.path}: it changed while in use. Run again once it is whole.")
        with reading_path(self.path):
            return self.path.open("rb")

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        """Around library calls that read the file, where any failure means that it is damaged."""
        with self._naming_damage():
            try:
                yield
            except (laspy.LaspyException, lazrs.LazrsError, struct.error, ValueError, OSError) as e:
                raise DamageError(f"it is damaged or cut ({type(e).__name__}: {e})") from e

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            raise FormatError(f"{self.path}: {error}. Copy or export the file again.") from error


def _with_classes(
    blocks: Iterator[np.ndarray], classes: Iterator[np.ndarray], column: int, mask: int
) -> Iterator[np.ndarray]:
    for block, codes in zip(blocks, classes, strict=True):
        block[:, column] = block[:, column] & (0xFF ^ mask) | codes
        yield block
