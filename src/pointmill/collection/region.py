"""An area and a grid of tiles, as they lie on a survey. Coordinates are those of the results."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from pointmill.collection.cache import cache_key
from pointmill.collection.frame import Frame
from pointmill.errors import FormatError
from pointmill.formats.layers.layer import Feature
from pointmill.geometry.polygons import PlanIndex
from pointmill.geometry.shapes import ShapeIndex, scaled
from pointmill.geometry.squares import group_by_square

Groups = Iterator[tuple[str, np.ndarray]]  # the name of a tile, and the indices of its places

_FILE_SUFFIX = re.compile(r"(\.copc)?\.la[sz]$|\.tiff?$", re.IGNORECASE)
_NO_FILE_NAME = re.compile(
    r'[\x00-\x1f/\\:*?"<>|]|^\.|\.$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)|.{200}', re.IGNORECASE
)


@dataclass(frozen=True)
class Squares:
    """Tiles on a grid through the origin. Each has its western and its southern edge."""

    size: float

    def groups(self, xy: np.ndarray) -> Groups:
        found = group_by_square(xy, self.size)
        members = np.split(found.order, found.starts[1:])
        for corner, own in zip((found.squares * self.size).tolist(), members, strict=False):
            yield "_".join(f"{n + 0:.3f}".rstrip("0").rstrip(".") for n in corner), own

    def box(self, name: str) -> np.ndarray:
        corner = np.rint(np.array(name.split("_"), float) / self.size)
        return np.array([corner, corner + 1]) * self.size


@dataclass(frozen=True)
class TileIndex:
    """Tiles that are polygons. A place in two of them belongs to the first."""

    names: tuple[str, ...]
    shapes: ShapeIndex

    @classmethod
    def of(cls, path: Path, features: Sequence[Feature], shapes: np.ndarray) -> "TileIndex":
        parts, spelt = defaultdict(list), dict[str, str]()
        for feature, shape in zip(features, shapes, strict=True):
            if (value := feature.fields.get("name")) is None:
                raise FormatError(
                    f"{path}: tile {feature.number} has no name. Give each one in a field `name`. "
                    f"Its fields are: {', '.join(feature.row) or 'none'}."
                )
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            name = _FILE_SUFFIX.sub("", str(value).strip())
            if not name or _NO_FILE_NAME.search(name):
                raise FormatError(f"{path}: the name {value!r} will not do for a file. Change it.")
            if spelt.setdefault(name.casefold(), name) != name:
                raise FormatError(
                    f"{path}: the names {name} and {spelt[name.casefold()]} are one file's on "
                    "many disks. Change one."
                )
            parts[name].append(shape)
        wholes = [own[0] if len(own) == 1 else shapely.union_all(own) for own in parts.values()]
        return cls(tuple(parts), ShapeIndex(np.array(wholes, object)))

    def groups(self, xy: np.ndarray) -> Groups:
        near = self.shapes.near(bounds_of(xy)) if len(xy) else []
        index, is_free = PlanIndex(xy[: len(xy) * bool(near)]), np.ones(len(xy), bool)
        for number in near:
            own = index.inside(self.shapes.shapes[number])
            if len(own := np.sort(own[is_free[own]])):
                is_free[own] = False
                yield self.names[number], own

    def box(self, name: str) -> np.ndarray:
        return np.reshape(self.shapes.shapes[self.names.index(name)].bounds, (2, 2))


@dataclass(frozen=True)
class Region:
    """With no area and no grid, it is the whole survey. A place on a border is on one side."""

    frame: Frame = field(default_factory=Frame)
    area: shapely.Geometry | None = None
    grid: Squares | TileIndex | None = None

    def __repr__(self) -> str:
        return self._digest

    @property
    def cuts(self) -> bool:
        return self.area is not None or self.grid is not None

    @cached_property
    def limit(self) -> shapely.Geometry | None:
        """Where results lie: in the area, and in the tiles of an index."""
        if not isinstance(self.grid, TileIndex):
            return self.area
        tiles = shapely.union_all(self.grid.shapes.shapes)
        return tiles if self.area is None else polygons_of(tiles & self.area)

    @cached_property
    def limit_in_metres(self) -> shapely.Geometry | None:
        if self.limit is None:
            return None
        return scaled(np.array([self.limit]), self.frame.metres_per_unit)[0]

    def holds(self, xy: np.ndarray) -> np.ndarray:
        """Which of N x 2 places lie within the limit."""
        return lie_inside(self.limit, xy)

    def holds_metres(self, xy: np.ndarray) -> np.ndarray:
        """Likewise, for an array of places in metres, of any shape."""
        return lie_inside(self.limit_in_metres, xy.reshape(-1, 2)).reshape(xy.shape[:-1])

    def touches(self, shapes: np.ndarray) -> np.ndarray:
        if self.limit is None:
            return np.ones(len(shapes), bool)
        is_near = np.zeros(len(shapes), bool)
        is_near[shapely.STRtree(shapes).query(self.limit, "intersects")] = True
        return is_near

    def groups(self, xy: np.ndarray) -> Groups:
        """The places in the area, by tile. With no grid, there is one tile, with no name."""
        own = np.flatnonzero(lie_inside(self.area, xy))
        if self.grid is None:
            yield from [("", own)] if len(own) else []
        elif len(own) == len(xy):
            yield from self.grid.groups(xy)
        else:
            yield from ((name, own[members]) for name, members in self.grid.groups(xy[own]))

    def count_astray(self, xy: np.ndarray, placed: int) -> int:
        """The number of places in the area that no tile holds, if `placed` of them have one."""
        is_index = isinstance(self.grid, TileIndex)
        return int(lie_inside(self.area, xy).sum()) - placed if is_index else 0

    @cached_property
    def _digest(self) -> str:
        return cache_key(self.frame.units, self.area and self.area.wkb_hex, self.grid)


def lie_inside(shape: shapely.Geometry | None, xy: np.ndarray) -> np.ndarray:
    """Which of N x 2 places lie in a polygon. With none, all do."""
    if shape is None or not len(xy):
        return np.ones(len(xy), bool)
    box = shapely.box(*(bounds_of(xy) + np.array([[-1e-6], [1e-6]])).ravel())
    is_inside = np.full(len(xy), is_whole := shapely.contains(shape, box))
    if not is_whole and shapely.intersects(shape, box):
        is_inside[PlanIndex(xy).inside(shape)] = True
    return is_inside


def polygons_of(shape: shapely.Geometry) -> shapely.Geometry:
    """An intersection, without the lines and points where two shapes only touch."""
    return shapely.MultiPolygon(
        [own for own in shapely.get_parts(shapely.get_parts(shape)) if own.area]
    )


def bounds_of(xy: np.ndarray) -> np.ndarray:
    return np.array([[end(xy[:, axis]) for axis in range(2)] for end in (np.min, np.max)])
