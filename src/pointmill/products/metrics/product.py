"""The `metrics` command: a raster with a band for each metric, and a layer of stands."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import shapely

from pointmill.collection.run import Parts
from pointmill.errors import PointmillError
from pointmill.formats.layers.writing import LayerOutput
from pointmill.geometry.shapes import ShapeIndex
from pointmill.products.lengths import parse_resolution
from pointmill.products.metrics.definitions import HEIGHTS, Definitions
from pointmill.products.metrics.stage import WHOLE, Returns
from pointmill.products.product import LayerFormat, Made, Product, Target, checked_by, option
from pointmill.products.run import ProductRun
from pointmill.products.tiled_raster import NO_DATA, TiledRaster
from pointmill.products.zones import PlacedZones, ZonesFile, as_records
from pointmill.progress import counted, log

_FINEST, _COARSEST = 1.0, 100.0  # metres, for a cell


def _parse_cell(given: str | float) -> float:
    if not 0.9 * _FINEST <= (cell := parse_resolution(given)) <= _COARSEST:
        raise PointmillError(
            f"Metrics take cells of {_FINEST:g} to {_COARSEST:g} m. Give wider areas as --zones."
        )
    return cell


def _parse_layers(given: str | float | Sequence[float]) -> tuple[float, ...]:
    words = re.split(r"[,;\s]+", given.strip()) if isinstance(given, str) else np.ravel(given)
    try:
        borders = np.array(words, float)
    except ValueError:
        borders = np.zeros(1)
    if not 0 < len(borders) <= 50 or not (np.diff([0, *borders, 1000]) >= 0.009).all():
        raise PointmillError(f"Cannot part layers at {given!r}. Give rising metres, as in 2,5,10.")
    return tuple(borders.tolist())


@dataclass(frozen=True)
class _Claimed:
    raster: TiledRaster
    stands: PlacedZones | None
    layer: LayerOutput | None


class Metrics(Product):
    """Write the mosaic `out/metrics.vrt` and, with `zones`, the layer `out/metrics.gpkg`."""

    TARGET = Target("out", "DIR", "The folder for the raster and the layer.")
    CHECKS = True
    RENAMED = {"resolution": "metrics_resolution"}  # noqa: RUF012

    resolution: Annotated[float | str, checked_by(_parse_cell)] = option(
        20.0, "METRES", "The side of a cell of the metrics. It may have a unit, as in 66ft."
    )
    zones: ZonesFile = None
    cover_height: float = option(2.0, "METRES", "Cover counts the first returns above this.", ge=0)
    height_cutoff: float | None = option(
        None, "METRES", "Take the heights' statistics only from returns above this.", ge=0
    )
    layers: Annotated[str | float | Sequence[float], checked_by(_parse_layers)] = option(
        "2,5,10,20,30", "METRES,...", "The heights between the layers of the canopy."
    )
    layer_format: LayerFormat = "gpkg"

    @classmethod
    def in_delivery(cls, name: str) -> Mapping[str, tuple[str, Mapping[str, Any]]]:
        return {name: (".", {})}

    def folder(self, out: Path) -> Path:
        return out / "metrics"

    def claim(self, run: ProductRun, out: Path) -> _Claimed:
        raster = TiledRaster.claim(run, out, "metrics", self.resolution)
        if self.zones is None:
            if (layer := out / f"metrics.{self.layer_format}").exists():
                log.warning(
                    "%s is from an earlier run. Give --zones to bring it up to date.", layer
                )
            return _Claimed(raster, None, None)
        stands = PlacedZones.read(self.zones, run).in_area(run)
        stands.require_near(run)
        return _Claimed(
            raster, stands, run.claim_layers(out / f"metrics.{self.layer_format}", "metrics")
        )

    def stage(self, run: ProductRun, claimed: _Claimed) -> Returns:
        shapes = claimed.stands.shapes if claimed.stands else np.empty(0, object)
        return Returns(claimed.raster.cell, self._definitions, ShapeIndex(shapes))

    def write(self, run: ProductRun, claimed: _Claimed, parts: Parts) -> Made:
        frame, names = run.frame, (*self._definitions.names, "surveyed", "partial")
        scales = np.where(np.isin(names, HEIGHTS), frame.metres_per_height_unit, 1.0)
        band = {
            "description": names,
            "unit": [frame.units.vertical.name if name in HEIGHTS else "" for name in names],
            "dtype": "float32",
            "nodata": NO_DATA,
            "crs": frame.system(heights=False),
        }
        made = claimed.raster.write(run, parts, band, scales)
        figures = {"metrics_resolution": claimed.raster.pixel, "bands": list(names)}
        if not (claimed.stands and claimed.layer):
            return replace(made, figures=figures)
        table = self._of_stands(claimed.stands.shapes, parts) / scales
        columns = dict(zip(names, table.round(4).T + 0, strict=True))
        columns |= {name: columns[name].astype(np.int64) for name in ("count", "first", "partial")}
        features = claimed.stands.with_figures("metrics", columns, run)
        claimed.layer.write([features], frame.wkt)
        if (is_empty := columns["count"] == 0).any():
            log.warning("%s: no points lie in %s.", self.zones, claimed.stands.named(is_empty))
        sentence = f"Measured {counted(int((~is_empty).sum()), 'stand')}"
        if partial := int((columns["partial"] & ~is_empty).sum()):
            sentence += f", {partial:,} of them only in part"
        outputs = [*made.outputs, *claimed.layer.paths]
        return Made(outputs, figures | {"stands": as_records(features)}, f"{sentence}.", made.tiles)

    @property
    def _definitions(self) -> Definitions:
        return Definitions(self.cover_height, self.height_cutoff, _parse_layers(self.layers))

    def _of_stands(self, shapes: np.ndarray, parts: Parts) -> np.ndarray:
        """A row for each stand. Its returns are held only until its last block has been read."""
        areas, last = np.zeros(len(shapes)), np.full(len(shapes), -1)
        for number, part in enumerate(parts.each("areas", "returns")):
            np.add.at(areas, part["areas"][:, 0].astype(int), part["areas"][:, 1])
            last[part["returns"][:, 0]] = number
        nothing, held = np.empty((0, 3), np.int64), dict[int, np.ndarray]()
        rows = np.tile(self._definitions.of(nothing[:, 1], nothing[:, 2], 1).T, (len(shapes), 1))
        for number, part in enumerate(parts.each("returns")):
            returns = part["returns"][np.argsort(part["returns"][:, 0], kind="stable")]
            stands, starts = np.unique(returns[:, 0], return_index=True)
            for stand, own in zip(stands.tolist(), np.split(returns, starts[1:]), strict=False):
                _, keys, counts = np.concatenate([held.pop(stand, nothing), own]).T
                keys, places = np.unique(keys, return_inverse=True)
                counts = np.bincount(places, counts).astype(np.int64)
                if last[stand] == number:
                    rows[stand] = self._definitions.of(keys, counts, 1)[:, 0]
                else:
                    held[stand] = np.column_stack([keys, keys, counts])
        share = (areas / shapely.area(shapes).clip(1e-9)).clip(0, 1)
        return np.column_stack([rows, share, share < WHOLE])
