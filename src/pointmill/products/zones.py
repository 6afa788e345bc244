"""The zones of an order, and sums of a raster over each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import shapely
from pydantic import Field

from pointmill.collection.block import cells_in
from pointmill.collection.run import Parts
from pointmill.collection.scope import MARGIN
from pointmill.errors import PointmillError
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.zones import Zones
from pointmill.geometry.shapes import covering, scaled
from pointmill.products.run import ProductRun
from pointmill.progress import log, notice

ZonesFile = Annotated[
    Path | None, Field(title="FILE", description="Polygons to measure, as .gpkg, .geojson or .shp.")
]


@dataclass(frozen=True)
class PlacedZones:
    zones: Zones
    shapes: np.ndarray  # in metres, with no heights

    @classmethod
    def read(cls, path: Path, run: ProductRun, layer: str = "zones") -> "PlacedZones":
        zones = Zones.read(path, layer)
        if not zones.features:
            raise PointmillError(f"{path}: it has no polygons. Draw at least one.")
        run.guard.protect(path)
        placed = cls(zones, shapely.force_2d(zones.placed_on(next(iter(run.files.values())))))
        is_left = ~shapely.is_empty(placed.shapes)
        if (is_broken := is_left & ~shapely.is_valid([own.shape for own in zones.features])).any():
            notice("%s: mended %s, as an outline crossed itself.", path, placed.named(is_broken))
        if blank := sorted([*zones.blank, *placed.numbers[~is_left].tolist()]):
            from pointmill.formats.fixes import name_polygons

            log.warning("%s: left out %s, with no area.", path, name_polygons(blank))
        if not is_left.any():
            raise PointmillError(f"{path}: no polygon has an area. Draw at least one.")
        return placed.only(is_left)

    def in_area(self, run: ProductRun) -> "PlacedZones":
        """Those that reach into the area."""
        limit = run.region.limit_in_metres
        is_kept = np.ones(len(self.shapes), bool)
        if limit is not None:
            is_kept = shapely.area(shapely.intersection(self.shapes, limit)) > 0
        if not is_kept.any():
            raise PointmillError(
                f"{self.zones.path}: no polygon lies in the area. Check their place."
            )
        is_part = run.region.area is not None or run.catalog.passed_over
        reach = limit.buffer(MARGIN) if limit is not None and is_part else None
        if reach and (is_far := is_kept & ~shapely.covers(reach, self.shapes)).any():
            raise PointmillError(
                f"{self.zones.path}: points are read up to {MARGIN:g} m beyond the area, which is "
                f"not all of {self.named(is_far)}. Widen --area, or cut the polygons."
            )
        if not is_kept.all():
            notice("%s: left out %s, outside the area.", self.zones.path, self.named(~is_kept))
        return self.only(is_kept)

    def only(self, chosen: np.ndarray) -> "PlacedZones":
        kept = tuple(compress(self.zones.features, chosen))
        return PlacedZones(replace(self.zones, features=kept), self.shapes[chosen])

    def require_near(self, run: ProductRun) -> None:
        """Refuse polygons that all lie off the survey, as those in a wrong CRS do."""
        boxes = np.array([file.claimed_bounds[:, :2].ravel() for file in run.files.values()])
        if not shapely.STRtree(self.shapes).query(shapely.box(*boxes.T)).size:
            raise PointmillError(
                f"{self.zones.path}: no polygon lies on the survey. Check their place and CRS."
            )

    def require_narrow(self, most: float, kind: str) -> None:
        sides = np.ptp(shapely.bounds(self.shapes).reshape(-1, 2, 2), axis=1)
        if (is_wide := (sides > most).any(axis=1)).any():
            raise PointmillError(
                f"{self.zones.path}: a {kind} may be {most:,.0f} m wide, unlike "
                f"{self.named(is_wide)}."
            )

    @property
    def numbers(self) -> np.ndarray:
        return np.array([feature.number for feature in self.zones.features])

    def fields(self, word: str, taken: Iterable[str]) -> dict[str, np.ndarray]:
        """The zones' numbers as the field `word`, and their own fields under free names."""
        return {word: self.numbers} | self.zones.columns([word, *taken], word)

    def records(self, word: str, taken: Iterable[str]) -> list[dict[str, Any]]:
        return as_records(Features(word, "", self.shapes, self.fields(word, taken)))

    def with_figures(
        self, layer: str, figures: Mapping[str, np.ndarray], run: ProductRun, word: str = "zone"
    ) -> Features:
        """The zones with their own fields, and these after them."""
        fields = self.fields(word, figures) | dict(figures)
        shapes = np.array([shapely.multipolygons(shapely.get_parts(s)) for s in self.shapes])
        return Features(
            layer, "MultiPolygon", scaled(shapes, 1 / run.frame.metres_per_unit), fields
        )

    def named(self, chosen: np.ndarray) -> str:
        """Such as `polygons 3, 5`."""
        from pointmill.formats.fixes import name_polygons

        return name_polygons(self.numbers[chosen].tolist())


def as_records(features: Features) -> list[dict[str, Any]]:
    return [dict(zip(features.fields, row, strict=True)) for row in features.rows()]


def cells_inside(
    shape: shapely.Geometry, parts: Parts, cell: float, *names: str
) -> Iterator[list[np.ndarray]]:
    """Block by block: the centres of the cells in a polygon, and their values in some rasters."""
    if shape.is_empty:
        return
    own = parts.reaching(bounds := np.reshape(shape.bounds, (2, 2)))
    for box, part in zip(own.boxes, own.each(*names), strict=True):
        first, end = cells_in(box, cell)
        low, high = cells_in(bounds, cell).clip(first, end)
        cells = np.indices(high - low).reshape(2, -1).T + low
        cells = cells[covering(shape, (cells + 0.5) * cell)]
        yield [(cells + 0.5) * cell, *(part[name][*(cells - first).T] for name in names)]
