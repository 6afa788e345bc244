"""The command `change`: its options, its raster, its polygons and its figures."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
import shapely

from pointmill.collection.neighbours import require_one_date
from pointmill.collection.run import Parts, run_stages
from pointmill.errors import PointmillError
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from pointmill.geometry.shapes import covering, joined, scaled, touching, unpacked
from pointmill.outputs import RECORDS
from pointmill.products.change.alignment import align
from pointmill.products.change.difference import (
    AREA,
    CORE,
    DEEPEST,
    SIGNS,
    UNDER,
    VOLUME,
    Difference,
    is_real,
)
from pointmill.products.change.surfaces import Dates, Surface
from pointmill.products.lengths import Resolution
from pointmill.products.product import LayerFormat, Made, Product, Target, checked_by, option
from pointmill.products.run import ProductRun
from pointmill.products.tiled_raster import NO_DATA, TiledRaster
from pointmill.products.zones import PlacedZones, ZonesFile, as_records, cells_inside
from pointmill.progress import counted, log, notice

_FORMATS = get_args(get_args(LayerFormat)[0])
_LEAST_COVERED, _MUCH = 0.95, 1 / 3  # of a zone; and of the site


def _parse_shift(given: str | Sequence[float]) -> np.ndarray | None:
    """A shift in metres, or None if it is to be measured."""
    words = re.split(r"[,;\s]+", given.strip().lower()) if isinstance(given, str) else given
    if words == ["auto"]:
        return None
    try:
        shift = np.zeros(3) if words == ["none"] else np.array(words, float).reshape(3)
        return np.asarray_chkfinite(shift)
    except ValueError:
        raise PointmillError(f"Cannot shift by {given!r}. Give auto, none or X,Y,Z.") from None


@dataclass(frozen=True)
class _Claimed:
    earlier: ProductRun
    raster: TiledRaster
    layers: LayerOutput
    table: LayerOutput | None
    zones: PlacedZones | None
    stable: PlacedZones | None


class Change(Product):
    """Write `out/difference.vrt` and `out/changes.gpkg`, for the terrain since `before`."""

    TARGET = Target("out", "DIR", "The folder for the difference and the changes.")
    ARGUMENTS, INPUTS = ("before",), "AFTER..."

    before: str | Path | Sequence[str | Path] | None = option(
        None, "FILE", "The classified files of an earlier date, for the product change."
    )
    zones: ZonesFile = None
    stable: Path | None = option(None, "FILE", "Polygons of ground that has not changed.")
    shift: Annotated[str | Sequence[float], checked_by(_parse_shift)] = option(
        "auto", "X,Y,Z", "The later date's shift in metres, if you know it; or none."
    )
    min_change: float = option(0.1, "METRES", "The least rise or fall that is a change.", ge=0)
    min_change_area: float = option(10.0, "M2", "The smallest change, in square metres.", ge=0)
    resolution: Resolution = 1.0
    layer_format: LayerFormat = "gpkg"

    @classmethod
    def in_delivery(cls, name: str) -> Mapping[str, tuple[str, Mapping[str, Any]]]:
        return {name: (".", {})}

    def claim(self, run: ProductRun, out: Path) -> _Claimed:
        if not self.before:
            raise PointmillError("A change needs --before: the classified files of the first date.")
        options, cache = run.options, out / RECORDS / "before.cache"
        if run.is_reprojected and options.to_crs is None:  # into the same UTM zone
            options = options.model_copy(update={"to_crs": run.frame.system(heights=False)})
        earlier = ProductRun(self.before, options, run.executor, (), cache)
        _require_whole(earlier)
        if not earlier.frame.fits(run.frame):
            raise PointmillError(
                f"The earlier date is in {earlier.frame}, and the later is in {run.frame}. Put "
                "both in one with --to-crs."
            )
        require_one_date(list(earlier.files.values()), run.executor.threads)
        for path in earlier.files:
            run.guard.protect(path)
        zones = PlacedZones.read(self.zones, run).in_area(run) if self.zones else None
        stable = PlacedZones.read(self.stable, run) if self.stable else None
        raster = TiledRaster.claim(run, out, "difference", self.resolution)
        names = ["changes", "zones"][: 1 + bool(zones)]
        layers = run.claim_layers(out / f"changes.{self.layer_format}", *names)
        table = run.claim_layers(out / "zones.csv", "zones") if zones else None
        ours = {*layers.paths, *(table.paths if table else ())}
        others = {*(out / f"changes.{own}" for own in _FORMATS), out / "zones.csv"} - ours
        if left := sorted(path.name for path in others if path.exists()):
            log.warning("An earlier run left %s in %s, which is out of date.", ", ".join(left), out)
        return _Claimed(earlier, raster, layers, table, zones, stable)

    def stage(self, run: ProductRun, claimed: _Claimed) -> Surface:
        return Surface(claimed.raster.cell)

    def write(self, run: ProductRun, claimed: _Claimed, parts: Parts) -> Made:
        frame, cell, zones = run.frame, claimed.raster.cell, claimed.zones
        before = claimed.earlier.work([self], lambda: [self.stage(run, claimed)], 0)
        _require_whole(claimed.earlier)
        if not before:
            raise PointmillError("The earlier date has no points to compare with.")
        claimed.earlier.tidy()
        dates = Dates.of(before[0], parts, cell)
        stable, avoided = (own and shapely.union_all(own.shapes) for own in (claimed.stable, zones))
        alignment = align(dates, stable, avoided or shapely.Polygon(), _parse_shift(self.shift))
        if not alignment.is_sure:
            notice("The ground is too even to show a shift in plan, in one direction or both.")
        stage = Difference(dates, alignment, self.min_change, run.region)
        results = run_stages(run.survey, [stage], run.executor)
        run.kept |= results.keys
        [differences] = results.parts
        shapes, kinds, table = self._changes(differences, cell)
        seen = sum(part["seen"].sum() for part in differences.each("seen")) * cell**2
        if table[:, AREA].sum() > _MUCH * seen and not stable and _parse_shift(self.shift) is None:
            log.warning(
                "Over a third of the ground has changed, so the shift may have been measured on "
                "the wrong part. Give --stable or --shift."
            )
        unit = frame.metres_per_height_unit
        fields = {
            "id": np.arange(1, len(shapes) + 1),
            "kind": kinds,
            "volume": table[:, VOLUME].round(2),
            "area": (table[:, AREA] / frame.metres_per_unit**2).round(2),
            "depth": (table[:, DEEPEST] / unit).round(2),
        }
        drawn = scaled(shapes, 1 / frame.metres_per_unit)
        heights = table[:, UNDER] / table[:, AREA] / unit
        layers = [Features("changes", "MultiPolygon", drawn, fields, heights, kinds)]
        figures: dict[str, Any] = {
            "shift": (alignment.shift.round(3) + 0).tolist(),
            "detection_limit": round(alignment.limit, 3),
            **{
                name: round(float(table[kinds == name, VOLUME].sum()), 2)
                for name in ("cut", "fill")
            },
            "changes": len(shapes),
        }
        if zones and claimed.table:
            layers.append(_by_zone(run, zones, shapes, differences, cell))
            claimed.table.write(layers[1:], frame.wkt)
            figures["zones"] = as_records(layers[1])
        band = {"description": "difference", "unit": frame.units.vertical.name, "dtype": "float32"}
        band |= {"nodata": NO_DATA, "crs": frame.system(heights=False)}  # type: ignore[dict-item]
        raster = claimed.raster.write(run, differences, band, unit)
        claimed.layers.write(layers, frame.wkt)
        tables = claimed.table.paths if claimed.table else ()
        outputs = [*raster.outputs, *claimed.layers.paths, *tables]
        return Made(outputs, {**raster.figures, **figures}, _sentence(figures), raster.tiles)

    def _changes(self, parts: Parts, cell: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The patches that are large enough, from the largest: their shapes, kinds and tables."""
        shapes, kinds, rows = [], [], []
        for name in SIGNS:
            found = list(parts.each(name, f"{name}_ends", f"{name} table"))
            pieces = np.concatenate([unpacked(part, name) for part in found])
            table = np.concatenate([part[f"{name} table"] for part in found])
            for members in touching(pieces):
                row = table[members].sum(axis=0)
                if row[CORE] * cell**2 >= self.min_change_area and is_real(row):
                    row[DEEPEST] = table[members, DEEPEST].max()
                    shapes.append(shapely.multipolygons(shapely.get_parts(joined(pieces[members]))))
                    kinds.append(name)
                    rows.append(row)
        order = np.argsort(
            -(table := np.reshape(rows, (-1, DEEPEST + 1)))[:, VOLUME], kind="stable"
        )
        return (
            scaled(np.array(shapes, object), cell)[order],
            np.array(kinds, object)[order],
            table[order],
        )


def _require_whole(earlier: ProductRun) -> None:
    """Refuse an earlier date with a bad file, whose place would seem not to have changed."""
    if failed := [path for path in earlier.catalog.paths if earlier.catalog.has_failed(path)]:
        raise PointmillError(
            f"{failed[0]}, of the earlier date, cannot be used. Mend or remove it."
        )


def _by_zone(
    run: ProductRun, zones: PlacedZones, changes: np.ndarray, parts: Parts, cell: float
) -> Features:
    """Each zone with its cut and fill, and the sum of all its differences, however small."""
    tree, sums = shapely.STRtree(changes), np.zeros((len(zones.shapes), 4))
    for zone, row in zip(zones.shapes, sums, strict=True):
        changed = shapely.union_all(changes[tree.query(zone)])
        for xy, cells, seen in cells_inside(zone, parts, cell, "cells", "seen"):
            real = cells[covering(changed, xy)].astype(float)
            row += (
                -real[real < 0].sum(),
                real[real > 0].sum(),
                np.nansum(cells),
                seen.sum(),
            )
    cut, fill, every, area = sums.T * cell**2
    covered = (area / shapely.area(zones.shapes).clip(1e-9)).clip(max=1)
    slack = shapely.length(zones.shapes) * cell / 4
    if (is_short := area + slack < _LEAST_COVERED * shapely.area(zones.shapes)).any():
        named = zones.named(is_short)
        log.warning("%s: the dates do not both show all the ground of %s.", zones.zones.path, named)
    figures = {"cut": cut, "fill": fill, "net": fill - cut, "raw_net": every}
    figures = {name: np.where(area > 0, own, np.nan) for name, own in figures.items()}
    figures = {name: own.round(2) + 0 for name, own in (figures | {"covered": covered}).items()}
    return zones.with_figures("zones", figures, run)


def _sentence(figures: Mapping[str, Any]) -> str:
    return (
        f"Found {counted(figures['changes'], 'change')}, with {figures['cut']:,.1f} m³ of cut and "
        f"{figures['fill']:,.1f} m³ of fill, after a shift of "
        f"({', '.join(f'{own:.2f}' for own in figures['shift'])}) m. The limit of detection is "
        f"{figures['detection_limit']:.2f} m."
    )
