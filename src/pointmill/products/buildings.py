"""A city model: each building as a solid in LoD 1.2 and 1.3."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.collection.frame import Frame
from pointmill.collection.run import Parts
from pointmill.errors import PointmillError
from pointmill.formats.cityjson import SCALE, Building, epsg_code, write_cityjson
from pointmill.geometry.prisms import Solid, extruded
from pointmill.geometry.shapes import scaled
from pointmill.outputs import Output
from pointmill.products.footprints import Outlining
from pointmill.products.product import Made, Target
from pointmill.products.roofs.houses import HEIGHTS, House
from pointmill.products.run import ProductRun
from pointmill.products.zones import PlacedZones
from pointmill.progress import counted, log


@dataclass(frozen=True)
class _Claimed:
    output: Output
    register: PlacedZones | None


class Buildings(Outlining):
    """Write each building as solids in CityJSON, with its ground, its eaves and its ridge."""

    TARGET = Target("out", "FILE", "A .city.json file.")

    @classmethod
    def in_delivery(cls, name: str) -> Mapping[str, tuple[str, Mapping[str, Any]]]:
        return {name: ("buildings.city.json", {})}

    def claim(self, run: ProductRun, out: Path) -> _Claimed:
        if out.suffix.lower() not in (".json", ".cityjson"):
            raise PointmillError(
                f"{out}: end the name in .city.json. For polygons, use `footprints --split`."
            )
        register = self.read_register(run)
        return _Claimed(run.claim(out, "the buildings"), register)

    def write(self, run: ProductRun, claimed: _Claimed, parts: Parts) -> Made:
        frame, names = run.frame, list[str]()
        houses, statuses, register = self.houses(run, self.blocks(run, parts)[0], claimed.register)
        own_fields = register.records("register", [*HEIGHTS, "status"]) if register else []
        groups = defaultdict(list)  # a registered building may have several polygons
        for number, house in enumerate(houses, 1):
            groups[house.row if house.row >= 0 else -number].append((number, house))

        def buildings() -> Iterator[Building]:
            for row, group in groups.items():
                main = max((house for _, house in group), key=lambda own: own.shape.area)
                unit = frame.metres_per_height_unit
                attributes = {name: round(getattr(main, name) / unit, 2) for name in HEIGHTS}
                fields = {"status": main.status} if register else {}
                fields |= own_fields[row] if row >= 0 else {}
                fields = {k: v for k, v in fields.items() if v not in (math.inf, -math.inf)}
                if solids := list(filter(None, (_solids(house, frame) for _, house in group))):
                    names.append(f"building-{group[0][0]}")
                    yield Building(names[-1], attributes | fields, solids)

        with claimed.output.open() as stream:
            write_cityjson(stream, buildings(), frame.wkt)
        if len(names) < len(groups):
            lacking = counted(len(groups) - len(names), "outline")
            log.warning("There is no solid for %s, too thin or tangled for one.", lacking)
        if frame.wkt and not epsg_code(frame.wkt):
            log.warning(
                "%s names no CRS, since that of the files has no EPSG code.", claimed.output
            )
        figures = self.tally(houses, statuses)[0] if register else {}
        sentence = f"Modelled {counted(len(names), 'building')}."
        return Made([claimed.output.path], {"solids": len(names)} | figures, sentence)


def _solids(house: House, frame: Frame) -> dict[str, Solid] | None:
    def on_grid(z: float) -> int:
        return round(z / frame.metres_per_height_unit / SCALE)

    def solid(parts: list[tuple[Any, float]]) -> Solid | None:
        shapes = scaled(np.array([own for own, _ in parts]), 1 / frame.metres_per_unit / SCALE)
        levels = (on_grid(level) for _, level in parts)
        return extruded(list(zip(shapes, levels, strict=True)), on_grid(house.base_z))

    plain = solid([(house.shape, house.level)])
    plain = plain or solid([(house.shape.buffer(0.03, join_style="mitre"), house.level)])
    if plain is None:
        return None
    return {"1.2": plain, "1.3": (solid(house.parts) if house.parts[1:] else None) or plain}
