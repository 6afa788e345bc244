"""The stages of a gather-table network, each as one kernel that takes a few rows at a time.

So what lies between two layers stays in the processor's cache, and no neighbours are copied.

Where `simd` packs pairs of int16, each row of inputs and each column of weights is scaled to the
same length before it is rounded. No dot product can then overflow, by Cauchy and Schwarz, and its
error is about 0.001% of the product of the true lengths. Nothing needs calibrating.

Arrays of features are float32, with their columns padded to whole vectors. No index is checked.
"""

import math
from typing import NamedTuple

import numpy as np

from pointmill.geometry import simd
from pointmill.geometry.jit import inner_kernel, kernel
from pointmill.geometry.simd import LANES, PER_WORD, pad_columns, padded

_ROWS = 48  # at a time
_TILE_ROWS = 4  # whose sums stay in registers
_LENGTH = 32_000.0  # of a row or a column, as int16
_SCALE, _BIAS, _FLOOR = range(3)


class Dense(NamedTuple):
    """A linear layer, with or without a ReLU, as the kernels take it."""

    words: np.ndarray  # the packed weights: for each `LANES` outputs, a row for each word of input
    finish: np.ndarray  # for each output: its `_SCALE`, `_BIAS` and `_FLOOR`
    inputs: int  # padded

    @classmethod
    def of(cls, weight: np.ndarray, bias: np.ndarray, relu: bool) -> "Dense":
        """Pack a weight matrix of outputs x inputs."""
        lengths = np.linalg.norm(weight, axis=1).clip(1e-20) / _LENGTH
        scaled = pad_columns(pad_columns(weight / lengths[:, None]).T).T.copy()
        words = np.rint(scaled).astype(np.int16).view(np.float32) if PER_WORD == 2 else scaled
        panels = words.reshape(-1, LANES, words.shape[1]).transpose(0, 2, 1)
        finish = np.array([lengths, bias, np.full(len(bias), 0 if relu else -np.inf)])
        return cls(_aligned(panels.reshape(-1, LANES)), pad_columns(finish), scaled.shape[1])


class Scratch(NamedTuple):
    """The working memory of one call."""

    words: np.ndarray  # the packed rows
    scales: np.ndarray  # for each row: the factor that packs it, and its inverse
    sums: np.ndarray
    first: np.ndarray  # two blocks for what lies between layers
    second: np.ndarray

    @classmethod
    def of(cls, widest: int) -> "Scratch":
        width = padded(widest) + LANES  # rows a power of two apart would evict each other
        words, first, second = (_aligned(np.zeros((_ROWS, width), np.float32)) for _ in range(3))
        sums = _aligned(np.zeros((1, _ROWS * LANES), np.float32))
        return cls(words, np.zeros((_ROWS, 2), np.float32), sums, first, second)


def empty(rows: int, width: int) -> np.ndarray:
    """An array of features whose vectors each lie within one cache line."""
    size = rows * padded(width)
    memory = np.empty(size + LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % LANES
    return memory[start : start + size].reshape(rows, padded(width))


def _aligned(array: np.ndarray) -> np.ndarray:
    copy = empty(*array.shape)
    copy.view(np.uint32)[:] = array.view(np.uint32)
    return copy


@inner_kernel
def _dense(
    x: np.ndarray, count: int, layer: Dense, adding: bool, out: np.ndarray, scratch: Scratch
) -> None:
    """Apply a layer to the first `count` rows of `x`. With `adding`, `out` joins its bias."""
    words, scales, sums = scratch.words, scratch.scales, scratch.sums
    weights, finish, depth = layer.words, layer.finish, layer.inputs // PER_WORD
    vectors, panels = layer.inputs // LANES, finish.shape[1] // LANES
    for row in range(count):
        squares = simd.full(0.0)
        for vector in range(vectors):
            values = simd.load(x, row, vector * LANES)
            squares += values * values
        length = math.sqrt(simd.total(squares) + np.float32(1e-30))
        scales[row, 0] = np.float32(_LENGTH) / length
        scales[row, 1] = np.float32(1 / _LENGTH) * length
    for row in range(count):
        scale = simd.spread(scales, row, 0)
        for vector in range(vectors):
            values = simd.load(x, row, vector * LANES)
            simd.pack(words, row, vector * (LANES // PER_WORD), values, scale)

    for panel in range(panels):
        column = panel * LANES
        for tile in range((count + _TILE_ROWS - 1) // _TILE_ROWS):
            row = tile * _TILE_ROWS
            a = b = c = d = simd.full(0.0)
            for word in range(depth):
                own = simd.load(weights, panel * depth + word, 0)
                a = simd.accumulate(a, simd.spread(words, row, word), own)
                b = simd.accumulate(b, simd.spread(words, row + 1, word), own)
                c = simd.accumulate(c, simd.spread(words, row + 2, word), own)
                d = simd.accumulate(d, simd.spread(words, row + 3, word), own)
            simd.store(sums, 0, row * LANES, a)
            simd.store(sums, 0, (row + 1) * LANES, b)
            simd.store(sums, 0, (row + 2) * LANES, c)
            simd.store(sums, 0, (row + 3) * LANES, d)
        scale, bias = simd.load(finish, _SCALE, column), simd.load(finish, _BIAS, column)
        floor = simd.load(finish, _FLOOR, column)
        for row in range(count):
            base = bias + simd.load(out, row, column) if adding else bias
            product = simd.as_floats(simd.load(sums, 0, row * LANES)) * scale
            result = product * simd.spread(scales, row, 1) + base
            simd.store(out, row, column, simd.maximum(floor, result))


@inner_kernel
def _gather_max(x: np.ndarray, table: np.ndarray, start: int, count: int, out: np.ndarray) -> None:
    """For `count` rows of the table from `start`, the maximum of the rows of `x` that they list."""
    for row in range(count):
        for vector in range(x.shape[1] // LANES):
            column = vector * LANES
            best = simd.load(x, np.int64(table[start + row, 0]), column)
            for slot in range(1, table.shape[1]):
                best = simd.maximum(best, simd.load(x, np.int64(table[start + row, slot]), column))
            simd.store(out, row, column, best)


@inner_kernel
def _pad(x: np.ndarray, start: int, count: int, out: np.ndarray) -> None:
    """Copy rows of any width, and pad them to whole vectors."""
    whole = x.shape[1] // LANES
    for row in range(count):
        simd.store(out, row, whole * LANES, simd.full(0.0))
        for vector in range(whole):
            simd.store(out, row, vector * LANES, simd.load(x, start + row, vector * LANES))
        if whole:  # the last vector overlaps the one before it
            last = x.shape[1] - LANES
            simd.store(out, row, last, simd.load(x, start + row, last))
        else:
            for column in range(x.shape[1]):
                out[row, column] = x[start + row, column]


@kernel
def enter(
    features: np.ndarray,
    embed: Dense,
    finer: np.ndarray,
    children: np.ndarray,
    down: Dense,
    out: np.ndarray,
    scratch: Scratch,
) -> None:
    """`out = embed(features) + down(max(finer[children]))`, or the first term with no children."""
    pooling = len(children) > 0
    for start in range(0, len(out), _ROWS):
        count, own = min(len(out) - start, _ROWS), out[start:]
        if pooling:
            _gather_max(finer, children, start, count, scratch.first)
            _dense(scratch.first, count, down, False, own, scratch)
        _pad(features, start, count, scratch.first)
        _dense(scratch.first, count, embed, pooling, own, scratch)


@kernel
def project(
    x: np.ndarray,
    layer: Dense,
    xyz: np.ndarray,
    place: np.ndarray,
    out: np.ndarray,
    scratch: Scratch,
) -> None:
    """`out = layer(x) + xyz @ place`. The positions, if `place` has rows, keep all their digits."""
    for start in range(0, len(out), _ROWS):
        count, own = min(len(out) - start, _ROWS), out[start:]
        for row in range(count if len(place) else 0):
            for vector in range(out.shape[1] // LANES):
                column, position = vector * LANES, simd.full(0.0)
                for axis in range(3):
                    along = simd.spread(xyz, start + row, axis)
                    position += along * simd.load(place, axis, column)
                simd.store(own, row, column, position)
        _dense(x[start:], count, layer, len(place) > 0, own, scratch)


@kernel
def mix(
    x: np.ndarray,
    y: np.ndarray,
    neighbours: np.ndarray,
    norm: np.ndarray,
    widen: Dense,
    narrow: Dense,
    scratch: Scratch,
) -> None:
    """`x += norm(max(y[neighbours]) - y)`, and then `x += narrow(widen(x))`."""
    for start in range(0, len(x), _ROWS):
        count, own = min(len(x) - start, _ROWS), x[start:]
        _gather_max(y, neighbours, start, count, scratch.first)
        for vector in range(x.shape[1] // LANES):
            column = vector * LANES
            scale, shift = simd.load(norm, _SCALE, column), simd.load(norm, _BIAS, column)
            for row in range(count):
                lead = simd.load(scratch.first, row, column) - simd.load(y, start + row, column)
                simd.store(own, row, column, lead * scale + shift + simd.load(own, row, column))
        _dense(own, count, widen, False, scratch.first, scratch)
        _dense(scratch.first, count, narrow, True, own, scratch)


@kernel
def rise(
    skip: np.ndarray,
    coarser: np.ndarray,
    parents: np.ndarray,
    layer: Dense,
    out: np.ndarray,
    scratch: Scratch,
) -> None:
    """`out = layer(relu(skip + coarser[parents]))`, or `layer(skip)` with no parents."""
    for start in range(0, len(out), _ROWS):
        count, own = min(len(out) - start, _ROWS), skip[start:]
        for row in range(count if len(parents) else 0):
            parent = np.int64(parents[start + row])
            for vector in range(skip.shape[1] // LANES):
                column = vector * LANES
                both = simd.load(own, row, column) + simd.load(coarser, parent, column)
                simd.store(own, row, column, simd.maximum(simd.full(0.0), both))
        _dense(own, count, layer, False, out[start:], scratch)


@kernel
def head(
    points: np.ndarray,
    voxels: np.ndarray,
    owners: np.ndarray,
    from_point: Dense,
    hidden: Dense,
    classes: Dense,
    logits: np.ndarray,
    scratch: Scratch,
) -> None:
    """`logits = classes(hidden(from_point(points) + voxels[owners]))`, with no padding."""
    first, second = scratch.first, scratch.second
    for start in range(0, len(logits), _ROWS):
        count = min(len(logits) - start, _ROWS)
        _pad(points, start, count, first)
        _gather_max(voxels, owners, start, count, second)
        _dense(first, count, from_point, True, second, scratch)
        _dense(second, count, hidden, False, first, scratch)
        _dense(first, count, classes, False, second, scratch)
        for row in range(count):
            for column in range(logits.shape[1]):
                logits[start + row, column] = second[row, column]
