"""What a model takes and gives, and the check that stands between a caller and an engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pointmill.errors import InputError

Arrays = Mapping[str, np.ndarray]
Shape = tuple[int | None, ...]  # None for an axis of any length


@dataclass(frozen=True)
class Tensor:
    """The name, shape and type of one input or output of a model."""

    name: str
    shape: Shape | None  # None where the model leaves even the number of axes open
    dtype: str

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {_shape_text(self.shape)}"


def shape_of(lengths: Iterable[object]) -> Shape:
    """A shape with None for each open axis, which engines mark with -1, None or a name."""
    return tuple(int(n) if isinstance(n, int | np.integer) and n >= 0 else None for n in lengths)


def size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


class Checker:
    """Turns what a caller gives into one contiguous array for each input, in order.

    With `casts`, any numbers are converted to the input's type. With `elastic`, an image may have
    another height and width than the ones declared.
    """

    def __init__(self, inputs: Sequence[Tensor], *, casts: bool, elastic: bool) -> None:
        self._inputs, self._casts, self._elastic = inputs, casts, elastic
        self._dtypes = {tensor.name: np.dtype(tensor.dtype) for tensor in inputs}
        # The last shape that passed, so that a run of like calls is checked once.
        self._passed: dict[str, Shape | None] = dict.fromkeys(self._dtypes)

    def __call__(self, given: Any) -> list[np.ndarray]:
        if type(given) is not dict:
            given = self._named(given)
        if given.keys() != self._dtypes.keys():
            raise self._wrong_names(given)
        arrays = []
        for tensor in self._inputs:
            array, dtype = given[tensor.name], self._dtypes[tensor.name]
            if type(array) is not np.ndarray or array.dtype != dtype:
                array = self._convert(tensor, array, dtype)
            if array.shape != self._passed[tensor.name]:
                self._check_shape(tensor, array.shape)
                self._passed[tensor.name] = array.shape
            arrays.append(array if array.flags.c_contiguous else array.copy())
        return arrays

    def _named(self, given: Any) -> Arrays:
        if isinstance(given, Mapping):
            return given
        if len(self._inputs) != 1:
            raise InputError(f"Give a dict of arrays by name. {self._takes()}")
        return {self._inputs[0].name: given}

    def _wrong_names(self, given: Arrays) -> InputError:
        if unknown := [name for name in given if name not in self._dtypes]:
            return InputError(f"There is no input {unknown[0]!r}. {self._takes()}")
        missing = next(name for name in self._dtypes if name not in given)
        return InputError(f"Input {missing!r} is missing. {self._takes()}")

    def _takes(self) -> str:
        return f"The model takes {'; '.join(map(str, self._inputs))}."

    def _convert(self, tensor: Tensor, value: Any, dtype: np.dtype) -> np.ndarray:
        """Make one input into an array of the model's type.

        Python's numbers have no type of their own to lose, so lists are converted.
        """
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"Input {tensor.name!r} is not an array ({error}).") from None
        kind, loose = array.dtype.kind, self._casts or not hasattr(value, "dtype")
        if array.dtype == dtype or (dtype.kind == "O" and kind in "US"):
            return array.astype(dtype, copy=False)
        if loose and kind in "biuf" and dtype.kind != "O":
            converted = array.astype(dtype)
            if dtype.kind == "f" or np.array_equal(converted, array):
                return converted
        actual = array.dtype if kind != "O" else f"a {type(value).__name__} of objects"
        remedy = f"Convert it with .astype({tensor.dtype!r})." if kind in "biuf" else self._takes()
        raise InputError(f"Input {tensor.name!r} must be {dtype}, not {actual}. {remedy}")

    def _check_shape(self, tensor: Tensor, shape: Shape) -> None:
        if (wanted := tensor.shape) is None:
            return
        if self._elastic and len(wanted) == 4:
            batch, channels, height, width = wanted
            if shape[2:] != (width, height):  # which would be a transposed image
                wanted = batch, channels, None, None
        if len(shape) != len(wanted) or any(
            length not in (None, actual) for length, actual in zip(wanted, shape, strict=True)
        ):
            raise InputError(
                f"Input {tensor.name!r} must have shape {_shape_text(tensor.shape)}, "
                f"not {_shape_text(shape)}."
            )


def _shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "(any shape)"
    return f"({', '.join('?' if length is None else str(length) for length in shape)})"
