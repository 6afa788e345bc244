"""Relating a layer's coordinates to a cloud's, which may be in another CRS."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely

from pointmill.crs import DEGREE
from pointmill.errors import FormatError, PointmillError
from pointmill.formats.projection import parse_system, plan_transform, same_plan
from pointmill.formats.source import Source
from pointmill.geometry.shapes import moved_in_plan

Shapes = Sequence[shapely.Geometry] | np.ndarray

_LOCAL = 5000  # a cloud this near its origin may well have polygons that look like degrees

_transform = lru_cache(maxsize=16)(plan_transform)  # the files of a batch share a few


@dataclass(frozen=True)
class Placement:
    """Converts shapes between a layer's CRS and a cloud's. With no `systems`, the two agree."""

    systems: tuple[str, str] | None = None  # the layer's and the cloud's

    @classmethod
    def of(
        cls, path: Path, shapes: Shapes, stated: str | None, default: str | None, file: Source
    ) -> "Placement":
        """Work out the layer's CRS, and raise if its shapes cannot be put on the cloud.

        A layer that has no `stated` CRS is in the cloud's coordinates, unless its shapes can only
        be in degrees. It is then in its format's `default`.
        """
        ours, theirs = parse_system(stated or ""), parse_system(file.crs.wkt or "")
        bounds = shapely.bounds(np.asarray(shapes, object)).reshape(-1, 4)
        like_degrees = not (np.abs(bounds) > [360, 90, 360, 90]).any()
        if ours and (ours.is_engineering or (ours.is_geographic and not like_degrees)):
            ours = None  # what a GIS writes for a layer that has no CRS
        if theirs and theirs.is_engineering:
            theirs = None

        if not (ours and theirs):
            if not like_degrees or (ours and not ours.is_geographic):
                return cls()
            if file.units.horizontal == DEGREE:
                return cls()
            is_far = np.abs(file.stored_plan).min(axis=0).max() > _LOCAL  # NaN if it is empty
            if not (is_far or (theirs and default and _lands_on(file, bounds, default))):
                return cls()
            ours = ours or parse_system(default or "")
        if ours and theirs:
            if same_plan(ours, theirs):
                return cls()
            try:
                _transform(*(systems := (ours.srs, theirs.srs)))
            except PointmillError as error:
                raise FormatError(
                    f"{path}: {error} Export its polygons in the CRS of {file.name}."
                ) from None
            return cls(systems)
        if not len(bounds):
            return cls()
        lacking = (
            "it states no CRS. Export them with their CRS"
            if theirs
            else f"{file.name} has no CRS. Give the cloud's with --crs"
        )
        raise FormatError(
            f"{path}: its polygons seem to be in longitude and latitude, and {lacking}."
        )

    def to_cloud(self, shapes: Shapes) -> np.ndarray:
        """The shapes in the cloud's coordinates. One that has no place in those becomes empty."""
        return self._converted(shapes, self.systems)

    def to_layer(self, shapes: Shapes) -> np.ndarray:
        """The inverse of `to_cloud`."""
        return self._converted(shapes, self.systems and self.systems[::-1])

    @staticmethod
    def _converted(shapes: Shapes, systems: tuple[str, str] | None) -> np.ndarray:
        if systems is None:
            return np.asarray(shapes, object)
        moved = moved_in_plan(np.asarray(shapes, object), _transform(*systems))
        corners, owners = shapely.get_coordinates(moved, return_index=True)
        moved[owners[~np.isfinite(corners).all(axis=1)]] = shapely.Polygon()
        return np.asarray(moved)


def _lands_on(file: Source, bounds: np.ndarray, system: str) -> bool:
    """Whether N x 4 bounds all lie near a cloud, if they are taken to be in this system."""
    try:
        corners = _transform(system, file.crs.wkt or "")(bounds.reshape(-1, 2))
    except PointmillError:
        return False
    low, high = file.stored_plan
    return bool(len(corners) and ((corners > low - _LOCAL) & (corners < high + _LOCAL)).all())
