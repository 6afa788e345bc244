"""Out-of-core tiling: points in any order, kept on disk by tile, each tile with its margin."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pointmill.geometry.squares import Grouping, Square, group_by_margin, group_by_square
from pointmill.spill import Spill

_PIECE = 400_000  # points


@dataclass(frozen=True)
class Sorted:
    """Points in the order of their grouping."""

    groups: Grouping
    xyz: np.ndarray
    values: np.ndarray

    @classmethod
    def by(cls, groups: Grouping, xyz: np.ndarray, values: np.ndarray) -> "Sorted":
        return cls(groups, xyz.take(groups.order, axis=0), values.take(groups.order, axis=0))


class TileRuns:
    """Points on disk, as sorted chunks end to end. A tile is one run from each chunk it is in."""

    def __init__(self, columns: int) -> None:
        self.xyz, self.values = Spill(np.float64, 3), Spill(np.uint16, columns)
        self._chunks = [np.empty((0, 4), np.int64)]  # per run: tile x, tile y, start, count

    def add(self, points: Sorted) -> None:
        """Append a sorted chunk. Add every chunk before reading any tile."""
        groups, start = points.groups, self.xyz.append(points.xyz)
        self.values.append(points.values)
        self._chunks.append(np.column_stack([groups.squares, start + groups.starts, groups.counts]))

    @cached_property
    def runs(self) -> dict[Square, np.ndarray]:
        """The (start, count) rows of each tile, with tiles in order of their first point."""
        table = np.concatenate(self._chunks)
        self._chunks.clear()
        groups = group_by_square(table[:, :3].astype(np.float64), 1.0)
        runs = np.split(table[groups.order, 2:], groups.starts[1:])
        return {(x, y): rows for (x, y), rows in zip(groups.squares.tolist(), runs, strict=False)}

    def pieces(self) -> Iterator[np.ndarray]:
        """Single runs that cover all the points, a bounded number at a time."""
        for start in range(0, len(self.xyz), _PIECE):
            yield np.array([[start, min(_PIECE, len(self.xyz) - start)]])

    def count(self, tile: Square) -> int:
        return int(self.runs[tile][:, 1].sum()) if tile in self.runs else 0

    def read(self, tile: Square, part: int, parts: int) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates and values of the tile's points `[part::parts]`."""
        runs = self.runs.get(tile, np.empty((0, 2), np.int64))
        if parts == 1 or not len(runs):
            return self.xyz.gather(runs), self.values.gather(runs)
        firsts = (part - np.cumsum(runs[:, 1]) + runs[:, 1]) % parts
        xyz, values = (
            np.concatenate(
                [
                    spill.read(start, count)[first::parts].copy()
                    for (start, count), first in zip(runs, firsts, strict=True)
                ]
            )
            for spill in (self.xyz, self.values)
        )
        return xyz, values

    def close(self) -> None:
        self.xyz.close()
        self.values.close()


class TileStore:
    """Tiles on disk. `cores` has each point once; `margins` has copies for nearby tiles.

    The `sort_` methods do the heavy work and may run in any thread. Their results go to `cores.add`
    and `margins.add`.
    """

    def __init__(self, size: float, margin: float, columns: int) -> None:
        self.size, self.margin = size, margin
        self.cores, self.margins = TileRuns(columns), TileRuns(columns)

    def sort_cores(self, xyz: np.ndarray, values: np.ndarray) -> Sorted:
        return Sorted.by(group_by_square(xyz, self.size), xyz, values)

    def sort_margins(
        self, xyz: np.ndarray, values: np.ndarray, *, borrowed: bool = False
    ) -> Sorted:
        """Sort points into margins. `borrowed` halo points are margin in their own tile too."""
        return Sorted.by(group_by_margin(xyz, self.size, self.margin, own=borrowed), xyz, values)

    def close(self) -> None:
        self.cores.close()
        self.margins.close()
