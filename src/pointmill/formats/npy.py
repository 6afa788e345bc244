"""NumPy's `.npy`: a structured array with x, y and z, or a plain one with a point in each row."""

from collections.abc import Collection, Iterator, Sequence
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.lib.recfunctions import unstructured_to_structured

from pointmill.cloud import PointCloud
from pointmill.crs import Crs
from pointmill.formats.conversion import Table
from pointmill.formats.protocol import (
    DamageError,
    Original,
    Reader,
    Update,
    check_claims,
    chunk_points,
)
from pointmill.formats.schema import Schema, count_values, unique_names, updated
from pointmill.outputs import Output

_WIDEST_UNNAMED = 16  # beyond this, with more columns than rows, it was saved transposed


class NpyFile(Reader):
    """Reads `.npy`. A result is always structured, so that it says which field is the class."""

    format, rewrites = "NumPy array", (".npy",)
    count: int

    def __init__(self, original: Original, columns: Sequence[str] | None) -> None:
        self._original, self.name = original, original.name
        with original.open():
            array = self._map()
            if array.dtype.names and array.ndim == 1:
                self._dtype = array.dtype
            else:
                self._dtype = np.dtype(
                    [(name, array.dtype) for name in self._names(array, columns)]
                )
            check_claims(len(array), count_values(self._dtype))
            self._schema = Schema.of(self._dtype)
        self.count, self.fields = len(array), tuple(self._schema.fields)

    def crs(self) -> Crs:
        return self._schema.crs()

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        return (self._schema.cloud(records, fields) for records in self._records())

    def check_rewrite(self, codes: Collection[int]) -> None:
        self._schema.check_codes(self._dtype, codes, self.name)

    def rewrite(self, output: Output, updates: Iterator[Update], threads: int) -> None:
        pairs = zip(self._records(), updates, strict=True)
        with output.open() as stream:
            _write(stream, (updated(*pair, self._schema) for pair in pairs), self.count)

    def _map(self) -> np.ndarray:
        """Memory-map the array, which refuses pickles and a shape too large for the file."""
        try:
            return npy.open_memmap(self._original.path, "r")
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
            raise DamageError(f"it is cut short, or not an array of numbers ({error})") from error

    def _names(self, array: np.ndarray, columns: Sequence[str] | None) -> list[str]:
        rows, width = array.shape if array.ndim == 2 else (0, 0)
        transposed = width > max(rows, _WIDEST_UNNAMED) and not columns
        if width < 3 or transposed or array.dtype.kind not in "iuf":
            raise self._original.refusal(
                f"it holds {array.dtype} in the shape {array.shape}. Save numbers with one point "
                "in each row and x, y and z first, or a structured array with those names."
            )
        check_claims(rows, width)
        if columns and len(columns) != width:
            raise self._original.refusal(f"it has {width} columns. Name each in --columns.")
        if width > 4 and not columns:
            self.assumptions = ["the columns after x, y and z go unused. Name them with --columns."]
        rest = ["intensity"] if width == 4 else [""] * (width - 3)
        return unique_names(columns or ["x", "y", "z", *rest])

    def _records(self) -> Iterator[np.ndarray]:
        step = chunk_points(self._dtype.itemsize)
        for start in range(0, max(self.count, 1), step):
            with self._original.open():  # a fresh map each time, or its pages would add up
                rows = np.array(self._map()[start : start + step])
            yield rows if rows.ndim == 1 else unstructured_to_structured(rows, self._dtype)


def create_npy(stream: BinaryIO, table: Table) -> None:
    _write(stream, table.chunks, table.count)


def _write(stream: BinaryIO, chunks: Iterator[np.ndarray], count: int) -> None:
    for records in chunks:
        if not stream.tell():
            header = npy.header_data_from_array_1_0(records) | {"shape": (count,)}
            npy.write_array_header_1_0(stream, header)
        stream.write(records.tobytes())
