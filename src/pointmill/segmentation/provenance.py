"""Telling the classes that an earlier model wrote into a result from those that its input had.

Water, bridges, wires and noise are kept by default, since a producer may have drawn them by hand.
Those that a model found deserve no such trust. So each result gets a record in `.pointmill/` of
where those codes came from elsewhere, and a later model classifies all the others afresh. The
record goes by place, so it holds for any format and order of points.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pointmill.cloud import PointCloud, class_codes
from pointmill.config.classes import Classes
from pointmill.errors import PointmillError
from pointmill.formats.projection import ToMetres
from pointmill.formats.source import Source
from pointmill.outputs import RECORDS, Output, untouched_checksum
from pointmill.runtime.limits import read_npz
from pointmill.segmentation.keeping import KeptCodes, doubtful_codes
from pointmill.storage import atomic_file, checksum

_LARGEST = 2**30  # bytes
_BORDER = 0.123456  # where cells of 1 m start, which is off the grid of any stored coordinates
_BITS = np.array([20, 20, 15])  # of a cell's key, beside 8 for the code


def _cells(xyz: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """A key for each point's code and cubic metre. Keys repeat 1,000 km apart."""
    places = np.floor(np.nan_to_num(xyz - _BORDER).clip(-1e15, 1e15)).astype(np.int64) % 2**_BITS
    return np.asarray(codes.astype(np.int64) << 55 | places @ [2**35, 2**15, 1])


@dataclass
class Provenance:
    """A model wrote these `codes` into a result, except in the `cells` where they were given."""

    codes: Collection[int] = ()
    cells: list[np.ndarray] = field(default_factory=list)
    to_metres: ToMetres | None = None  # how the places were made of the stored coordinates

    @classmethod
    def of(cls, source: Source) -> "Provenance":
        """The record of a file that is an untouched result. For any other, it has no codes."""
        if source.reader.in_memory or (source.whole and source.whole.crs != source.crs):
            return cls()
        path = source.absolute_path
        record, receipt = (path.parent / RECORDS / f"{path.name}.{end}" for end in ("npz", "json"))
        with suppress(OSError, ValueError, LookupError, TypeError, PointmillError):
            if record.exists():
                saved = read_npz(record, _LARGEST)
                if saved["checksum"].item() == checksum(path):
                    codes, cells = saved["codes"], saved["steps"].cumsum()
                    if str(saved.get("to_metres")) == repr(source.to_metres):
                        return cls(codes.tolist(), [cells])
                    # In other units or axes no cell is found, so a code that has any is kept whole.
                    return cls(np.setdiff1d(codes, cells >> _BITS.sum()).tolist())
            elif receipt.exists() and untouched_checksum(path):
                return cls._of_receipt(json.loads(receipt.read_bytes()))
        return cls()

    @classmethod
    def _of_receipt(cls, receipt: Mapping[str, Any]) -> "Provenance":
        """A batch's receipt tells only of the codes that no point came with."""
        codes = doubtful_codes(Classes.of(receipt["classes"], receipt["indoor"]))
        return cls(() if receipt.get("corrected") else codes - dict(receipt["kept"]).keys())

    def without(self, chunks: Iterable[PointCloud], kept: KeptCodes) -> Iterator[PointCloud]:
        """The chunks, with those of the earlier model's classes cleared that would be kept."""
        wanted = np.isin(np.arange(256), list(kept.renewable.intersection(self.codes)))
        given = np.concatenate([*self.cells, [np.iinfo(np.int64).max]])
        for chunk in chunks:
            if wanted.any():
                own = class_codes(chunk).copy()
                found = np.flatnonzero(wanted[own] & (class_codes(chunk, "withheld") == 0))
                cells = _cells(chunk.xyz[found], own[found])
                own[found[given[np.searchsorted(given, cells)] != cells]] = kept.stays.argmin()
                chunk = PointCloud(chunk.xyz, {**chunk.fields, "classification": own})
            yield chunk

    def noting(self, chunks: Iterable[PointCloud], kept: KeptCodes) -> Iterator[PointCloud]:
        """Pass on the chunks of an input, and note the points that will keep their codes."""
        wanted = kept.stays & np.isin(np.arange(256), list(self.codes))
        for chunk in chunks:
            found = np.flatnonzero(wanted[codes := class_codes(chunk)])
            self.add(chunk.xyz[found], codes[found])
            yield chunk

    def add(self, xyz: np.ndarray, codes: np.ndarray) -> None:
        """Note points, in metres, whose codes are not the model's."""
        if (own := np.isin(codes, list(self.codes))).any():
            self.cells.append(np.unique(_cells(xyz[own], codes[own])))

    def save(self, result: Output) -> None:
        """Record it for a result that has just been written. Without it, its codes are kept."""
        if result.record is None or not self.codes:
            return
        cells = np.unique(np.concatenate([np.empty(0, np.int64), *self.cells]))
        with (
            suppress(PointmillError, OSError),
            atomic_file(
                result.record.with_suffix(".npz"), no_more_open_than=[result.path], sync=False
            ) as stream,
        ):
            np.savez_compressed(
                stream,
                checksum=result.record.read_text("ascii").split()[0],
                codes=np.array(sorted(self.codes), np.uint8),
                to_metres=repr(self.to_metres),
                steps=np.diff(cells, prepend=0),
            )
