"""The exact Delaunay surface through any number of points, in bounded memory.

Each block is triangulated with a margin. A triangle whose circle fits in that margin belongs to
the whole triangulation. Any other triangle of the whole has its corners on the rim of a gap, such
as a roof or a lake leaves. So the few points on rims are gathered from the blocks around, and their
own triangulation gives the rest.
"""

import numpy as np

from pointmill.geometry.jit import int64, kernel
from pointmill.geometry.neighbours import nearest_points
from pointmill.geometry.tin import FINE, Tin

MARGIN = 8.0  # metres
LONGEST_EDGE = 500.0  # metres; a triangle with a longer one gives no height

_PRIMES = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F], np.uint64)
_LATTICE = 1e4  # per metre
_JITTER_BITS = 14  # in ticks, which makes up to 0.03 mm each way
_NUDGE = 2e-4  # metres


class LocalTin:
    """The part of the surface in a 2 x 2 box that the points within `MARGIN` of it settle."""

    def __init__(self, xyz: np.ndarray, box: np.ndarray) -> None:
        moved, self._box = np.empty_like(xyz), box
        count = _jitter(xyz, box + np.array([[-MARGIN], [MARGIN]]), moved)
        self._tin, self._rim = Tin(moved[:count], FINE) if count else None, np.empty((0, 4))
        if self._tin:
            self._is_wide, self._rim = self._tin.wide_circles(MARGIN)

    def heights(self, xy: np.ndarray) -> np.ndarray:
        """The height at each place, or NaN where its triangle is too wide to be sure of."""
        if self._tin is None:
            return np.full(len(xy), np.nan)
        z, triangles = self._tin.locate(xy)
        return np.where((triangles < 0) | self._is_wide[triangles], np.nan, z)

    def rim(self) -> np.ndarray:
        """The corners of wide triangles, as x, y, z and the widest circle through each."""
        rim = self._rim
        rim = rim[((rim[:, :2] >= self._box[0]) & (rim[:, :2] < self._box[1])).all(axis=1)]
        return np.asarray(rim[np.argsort(rim[:, 0] + 1j * rim[:, 1])])


def reaching(rim: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The points of a rim whose circles may reach a box. Only they can be corners of its gaps."""
    x, y = (np.maximum(box[0, axis] - rim[:, axis], rim[:, axis] - box[1, axis]) for axis in (0, 1))
    return np.asarray(rim[np.maximum(x, y) <= np.minimum(rim[:, 3], LONGEST_EDGE)])


class GapTin:
    """The rest of the surface, from the rims that reach it."""

    def __init__(self, rims: np.ndarray) -> None:
        self._xyz = rims[:, :3]
        self._tin = Tin(self._xyz, FINE) if len(rims) else None

    def heights(self, xy: np.ndarray) -> np.ndarray:
        """The heights at places in gaps. They are NaN outside the triangles."""
        return _spanned(self._tin, xy) if self._tin else np.full(len(xy), np.nan)

    def nearest(self, xy: np.ndarray) -> np.ndarray:
        """The height of the point that is nearest to each place, or NaN with none in reach."""
        if self._tin is None:
            return np.full(len(xy), np.nan)
        origin = xy[0].round(-2)
        points, places = (
            np.pad(p[:, :2] - origin, [(0, 0), (0, 1)]).astype("f4") for p in (self._xyz, xy)
        )
        found = self._xyz[nearest_points(points, places, 1)[:, 0]]
        return np.where(np.hypot(*(found[:, :2] - xy).T) <= LONGEST_EDGE, found[:, 2], np.nan)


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


@kernel
def _jitter(xyz: np.ndarray, box: np.ndarray, moved: np.ndarray) -> int:
    """Take the points in a box, each moved a little in plan by a hash of its position.

    Four points on one circle, as in any grid, have two triangulations. Once moved they have one,
    whichever other points are there, and in whatever order.
    """
    count = 0
    for i in range(len(xyz)):
        if box[0, 0] <= xyz[i, 0] <= box[1, 0] and box[0, 1] <= xyz[i, 1] <= box[1, 1]:
            x, y = np.rint(xyz[i, 0] * _LATTICE), np.rint(xyz[i, 1] * _LATTICE)
            mixed = np.uint64(int64(x)) * _PRIMES[0] + np.uint64(int64(y)) * _PRIMES[1]
            mixed = (mixed ^ mixed >> np.uint64(29)) * _PRIMES[0]
            for axis in range(2):
                bits = mixed >> np.uint64(64 - _JITTER_BITS * (axis + 1))
                step = int64(bits) % 2**_JITTER_BITS - 2 ** (_JITTER_BITS - 1)
                ticks = np.rint((y if axis else x) * (FINE.ticks / _LATTICE))
                moved[count, axis] = (ticks + step) / FINE.ticks
            moved[count, 2], count = xyz[i, 2], count + 1
    return count
