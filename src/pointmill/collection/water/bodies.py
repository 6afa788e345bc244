"""Water bodies with their levels, and what they do to the terrain's points."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import shapely

from pointmill.collection.cache import cache_key
from pointmill.geometry.neighbours import nearest_points
from pointmill.geometry.shapes import covering

# With no point nearer to the shore than half of its spacing, no triangle can cross it.
_SPACING, _CLEARANCE = 0.5, 0.3  # metres
_WAVES = 0.3  # metres, within which a point is on the surface


@dataclass(frozen=True)
class Body:
    """A 3D polygon in metres. It is kept as WKB, since threads cannot share a geometry."""

    wkb: bytes = field(repr=False)
    level: float  # of a river, the middle of its range
    is_river: bool
    digest: str

    @classmethod
    def of(cls, shape: shapely.Geometry) -> "Body":
        z, wkb = shapely.get_coordinates(shape, include_z=True)[:, 2], shape.wkb
        digest = cache_key(np.frombuffer(wkb, np.uint8))
        return cls(wkb, float(z.min() + z.max()) / 2, bool(np.ptp(z)), digest)

    @property
    def shape(self) -> shapely.Geometry:
        return shapely.from_wkb(self.wkb)

    def shoreline(self, box: np.ndarray) -> np.ndarray:
        """Close points along the edges that come near a box. They do not depend on the box."""
        rings = shapely.get_rings(shapely.get_parts(self.shape))
        xyz, ring = shapely.get_coordinates(rings, include_z=True, return_index=True)
        starts, ends = xyz[:-1], xyz[1:]
        low, high = np.minimum(starts, ends)[:, :2], np.maximum(starts, ends)[:, :2]
        own = (ring[:-1] == ring[1:]) & ((low <= box[1]) & (high >= box[0])).all(axis=1)
        starts, steps = starts[own], (ends - starts)[own]
        counts = np.ceil(np.hypot(*steps.T[:2]) / _SPACING).astype(np.intp)
        edge = np.repeat(np.arange(len(counts)), counts)
        along = (np.arange(len(edge)) - (counts.cumsum() - counts)[edge]) / counts[edge]
        return np.asarray(starts[edge] + along[:, None] * steps[edge])

    def levels_at(self, xy: np.ndarray) -> np.ndarray | float:
        """The height of the surface, which in a river is that of the nearest shore."""
        if not self.is_river or not len(xy):
            return self.level
        shore = shapely.get_coordinates(self.shape, include_z=True)
        if not len(shore := self.shoreline(_bounds(shore))):
            return self.level
        flat = ((np.pad(p[:, :2] - xy[0, :2], [(0, 0), (0, 1)])).astype("f4") for p in (shore, xy))
        return np.asarray(shore[nearest_points(next(flat), next(flat), 1)[:, 0], 2])


@dataclass(frozen=True)
class Water:
    """Some bodies of water. Its `repr` stands for their shapes."""

    bodies: Sequence[Body] = ()

    def __bool__(self) -> bool:
        return bool(self.bodies)

    def __reduce__(self) -> tuple[type["Water"], tuple[Sequence[Body]]]:
        return Water, (self.bodies,)

    @property
    def lakes(self) -> "Water":
        return Water([body for body in self.bodies if not body.is_river])

    @property
    def rivers(self) -> "Water":
        return Water([body for body in self.bodies if body.is_river])

    def near(self, box: np.ndarray) -> "Water":
        """Those that reach a box. Only one thread may ask."""
        found = self._tree.query(shapely.box(*box.ravel()))
        found = found[shapely.intersects(self._tree.geometries[found], shapely.box(*box.ravel()))]
        return Water(tuple(self.bodies[index] for index in sorted(found)))

    def within(self, box: np.ndarray, margin: float = 0) -> list[shapely.Geometry]:
        """Each body in plan, grown by a margin. It is right only inside the box."""
        window = shapely.box(*box.ravel()).buffer(margin + 1, join_style="mitre")
        cut = (shapely.force_2d(body.shape) & window for body in self.bodies)
        return [shape.buffer(margin, quad_segs=2) for shape in cut]

    def covers(self, xy: np.ndarray, margin: float = 0) -> np.ndarray:
        """Which places lie on the water, or within a margin of it."""
        is_wet = np.zeros(len(xy), bool)
        for shape in self.within(_bounds(xy), margin) if len(xy) else ():
            is_wet[covering(shape, xy)] = True
        return is_wet

    def levels_at(self, xy: np.ndarray) -> np.ndarray:
        """The height of the surface at each place, or NaN on land."""
        levels = np.full(len(xy), np.nan)
        for body in self.bodies:
            inside = covering(body.shape, xy)
            levels[inside] = body.levels_at(xy[inside])
        return levels

    def floats(self, xyz: np.ndarray) -> np.ndarray:
        """Which points lie on the surface."""
        return np.asarray(np.abs(xyz[:, 2] - self.levels_at(xyz)) <= _WAVES)

    def flatten(self, xyz: np.ndarray, box: np.ndarray) -> np.ndarray:
        """The terrain's points of a box, with shorelines in place of those on the water."""
        shores = (body.shoreline(box) for body in self.bodies)
        return np.concatenate([xyz[~self.covers(xyz, _CLEARANCE)], *shores])

    @cached_property
    def _tree(self) -> shapely.STRtree:
        shapely.prepare(shapes := [body.shape for body in self.bodies])
        return shapely.STRtree(shapes)


def _bounds(places: np.ndarray) -> np.ndarray:
    x, y = places[:, 0], places[:, 1]
    return np.array([[x.min(), y.min()], [x.max(), y.max()]])
