"""A user's polygons, such as stockpiles or lakes, as they lie on a survey."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from pointmill.errors import FormatError, reading_path
from pointmill.formats.layers import open_layer
from pointmill.formats.layers.layer import Feature
from pointmill.formats.layers.placing import Placement
from pointmill.formats.source import Source
from pointmill.geometry.shapes import mended, scaled


@dataclass(frozen=True)
class Zones:
    """The polygons of a file. Those that cross themselves are mended."""

    path: Path
    features: tuple[Feature, ...]
    crs: str | None
    default_crs: str | None
    blank: tuple[int, ...] = ()  # the numbers of rows that have fields, but no outline

    @classmethod
    def read(cls, path: Path, name: str) -> "Zones":
        """Read the file's layer of this name, or its only one."""
        layer = open_layer(path, name, {})
        with reading_path(path):
            path.stat()
        features, crs = layer.read()
        drawn = [own for own in features if own.shape is not None and not own.shape.is_empty]
        blank = {own.number for own in features if own.fields} - {own.number for own in drawn}
        polygons = tuple(_as_polygon(own, path) for own in drawn)
        return cls(path, polygons, crs, layer.default_crs, tuple(sorted(blank)))

    def placed_on(self, file: Source) -> np.ndarray:
        """The shapes in a cloud's frame and in metres. Any heights are in the cloud's unit."""
        shapes = [feature.shape for feature in self.features]
        placement = Placement.of(self.path, shapes, self.crs, self.default_crs, file)
        if file.to_metres.projection or file.up != "z":
            raise FormatError(f"{file.name}: project it to a local CRS, to use {self.path} on it.")
        moved = np.array([*map(mended, placement.to_cloud(shapes))], object)
        return scaled(moved, file.units.horizontal.metres, file.units.vertical.metres)

    def columns(self, taken: Sequence[str], word: str) -> dict[str, np.ndarray]:
        """Its own fields. One whose name is `taken`, in any letter case, gets `word` before it."""
        columns, used = {}, {name.casefold() for name in (*taken, "fid", "geom", "x", "y")}
        for name in dict.fromkeys(name for feature in self.features for name in feature.row):
            values = [np.asarray(own.row.get(name), object).tolist() for own in self.features]
            values = [value.item() if isinstance(value, np.generic) else value for value in values]
            while name.casefold() in used:
                name = f"{word}_{name}"
            used.add(name.casefold())
            columns[name] = _column(values)
        return columns


def _column(values: list[object]) -> np.ndarray:
    """Numbers if all are, and otherwise text."""
    if all(type(value) is int and abs(value) < 2**63 for value in values):
        return np.array(values, np.int64)
    is_exact = all(type(value) is not int or abs(value) < 2**53 for value in values)
    if is_exact and all(type(value) in (int, float, type(None)) for value in values):
        return np.array(values, float)
    return np.array([None if value is None else str(value) for value in values], object)


def _as_polygon(feature: Feature, path: Path) -> Feature:
    """A closed line, as CAD draws an outline, is taken for the polygon inside it."""
    shape: shapely.Geometry = feature.shape
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise FormatError(f"{path}: polygon {feature.number} has a corner that is no number.")
    if shape.geom_type == "LineString" and shape.is_closed and len(shape.coords) > 3:
        shape = shapely.Polygon(shape)
    if shape.geom_type not in ("Polygon", "MultiPolygon"):
        raise FormatError(
            f"{path}: feature {feature.number} is a {shape.geom_type}. Draw it as a polygon."
        )
    return replace(feature, shape=shape)
