"""The exact Delaunay surface through any number of points, in bounded memory.

Each square is triangulated with a margin. A triangle whose circle fits in that margin belongs to
the whole triangulation. Any other triangle of the whole has its corners on the rim of a gap, such
as a roof or a lake leaves. So the few points on rims are gathered from all squares, and their own
triangulation gives the rest.
"""

from collections.abc import Callable, Collection, Iterator, Set
from concurrent.futures import Executor
from contextlib import closing

import numpy as np

from pointmill.geometry.ground import FINE, Tin
from pointmill.geometry.squares import Square
from pointmill.geometry.tiles import Sorted, TileStore
from pointmill.spill import Spill
from pointmill.threads import map_ahead

LONGEST_EDGE = 500.0  # metres; a triangle with a longer one gives no height

_PRIMES = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F], np.uint64)
_LATTICE = 1e4  # per metre
_JITTER_BITS = 14  # in ticks, which makes up to 0.03 mm each way
_NUDGE = 2e-4  # metres

Positions = Callable[[Square], np.ndarray]  # the N x 2 places in a square that need a height


class TiledTin:
    """A TIN whose points are kept on disk. Add them all before asking for heights."""

    def __init__(self, size: float, margin: float, pool: Executor, threads: int) -> None:
        self._store, self._pool, self._threads = TileStore(size, margin, 1), pool, threads
        self._far_rims = [np.empty((0, 3))]

    def sort(self, xyz: np.ndarray) -> tuple[Sorted, Sorted]:
        """Prepare points for `add`. Any thread may call this."""
        xyz, values = _jittered(xyz), np.zeros((len(xyz), 1), np.uint16)
        return self._store.sort_cores(xyz, values), self._store.sort_margins(xyz, values)

    def add(self, cores: Sorted, margins: Sorted) -> None:
        self._store.cores.add(cores)
        self._store.margins.add(margins)

    def add_rim(self, xyz: np.ndarray) -> None:
        """Take the `rim` of another TIN with the same margin, in place of its far points."""
        self._far_rims.append(xyz)

    def squares(self) -> Set[Square]:
        """The squares that hold points."""
        return self._store.cores.runs.keys()

    def rim(self) -> np.ndarray:
        """The points at the edge of the data, and of each gap that is wider than the margin."""
        parts = self._triangulated((), lambda _: np.empty((0, 2)), lambda: None)
        return np.concatenate([np.empty((0, 3)), *(rim for _, _, rim in parts)])

    def heights(
        self, squares: Collection[Square], positions: Positions, tick: Callable[[], None]
    ) -> Iterator[tuple[Square, np.ndarray]]:
        """The heights at each square's positions. They are NaN outside the triangles."""
        rims, runs = [*self._far_rims], {}
        with closing(Spill(np.float64)) as known:
            for square, z, rim in self._triangulated(squares, positions, tick):
                rims.append(rim)
                if z is not None:
                    runs[square] = known.append(z), len(z)
            xyz = np.concatenate(rims)
            gaps = Tin(xyz, FINE) if len(xyz) else None

            def complete(square: Square) -> tuple[Square, np.ndarray]:
                z = known.read(*runs[square])
                if gaps and (missing := np.isnan(z)).any():
                    z[missing] = _spanned(gaps, positions(square)[missing])
                return square, z

            yield from map_ahead(self._pool, complete, squares, self._threads + 1)

    def close(self) -> None:
        self._store.close()

    def _triangulated(
        self, squares: Collection[Square], positions: Positions, tick: Callable[[], None]
    ) -> Iterator[tuple[Square, np.ndarray | None, np.ndarray]]:
        """For each square, the heights that its margin settles if it is wanted, and its rim."""
        store, wanted = self._store, set(squares)
        store.margins.runs  # noqa: B018 (fills the cache, which threads would race for)

        def triangulate(square: Square) -> tuple[Square, np.ndarray | None, np.ndarray]:
            xyz = np.concatenate([r.read(square, 0, 1)[0] for r in (store.cores, store.margins)])
            xy = positions(square) if square in wanted else None
            if not len(xyz):
                return square, None if xy is None else np.full(len(xy), np.nan), xyz
            tin = Tin(xyz, FINE)
            is_wide = tin.wider_than(store.margin)
            rim = tin.corners(is_wide)
            rim = rim[(np.floor(rim[:, :2] / store.size) == square).all(axis=1)]
            if xy is None:
                return square, None, rim
            z, triangles = tin.locate(xy)
            return square, np.where((triangles < 0) | is_wide[triangles], np.nan, z), rim

        everywhere = sorted(wanted | store.cores.runs.keys())
        for result in map_ahead(self._pool, triangulate, everywhere, self._threads + 1):
            tick()
            yield result


def _spanned(tin: Tin, xy: np.ndarray) -> np.ndarray:
    """The heights at places in wide triangles, or NaN.

    Along a straight edge of the data, moving the points leaves slivers that join far-off ones. A
    place on that edge takes the height from just beside it.
    """
    z, triangles = tin.locate(xy)
    longest, width = tin.extents(triangles)
    on_edge = np.flatnonzero((triangles >= 0) & ((width < _NUDGE) | (longest > LONGEST_EDGE)))
    for step in _NUDGE * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]):
        beside, others = tin.locate(xy[on_edge] + step)
        length, width = tin.extents(others)
        better = (others >= 0) & (width >= _NUDGE) & (length <= LONGEST_EDGE)
        z[on_edge[better]], longest[on_edge[better]] = beside[better], length[better]
    return np.where((triangles >= 0) & (longest <= LONGEST_EDGE), z, np.nan)


def _jittered(xyz: np.ndarray) -> np.ndarray:
    """Move each point a little in plan, by a hash of its position.

    Four points on one circle, as in any grid, have two triangulations. Once moved they have one,
    whichever other points are there, and in whatever order.
    """
    lattice, moved = np.rint(xyz[:, :2] * _LATTICE), xyz.copy()
    x, y = lattice.astype(np.int64).view(np.uint64).T
    mixed = x * _PRIMES[0] + y * _PRIMES[1]
    mixed = (mixed ^ mixed >> np.uint64(29)) * _PRIMES[0]
    for axis in range(2):
        bits = mixed >> np.uint64(64 - _JITTER_BITS * (axis + 1)) & np.uint64(2**_JITTER_BITS - 1)
        ticks = np.rint(lattice[:, axis] * (FINE.ticks / _LATTICE)) - 2 ** (_JITTER_BITS - 1)
        moved[:, axis] = (ticks + bits) / FINE.ticks
    return moved
