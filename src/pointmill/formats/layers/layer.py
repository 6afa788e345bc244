"""The `Layer` interface of every vector format, and the features that it reads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely

from pointmill.errors import FormatError
from pointmill.formats.schema import normalise_name

NewFeature = tuple[shapely.Geometry, Mapping[str, Any]]  # a polygon, and the values that it has

_MOST_FEATURES = 100_000


@dataclass(frozen=True)
class Feature:
    """A geometry and its fields, which go by `normalise_name`. Empty fields are left out."""

    number: int  # as a GIS shows it; in GeoJSON, its place from 1
    shape: shapely.Geometry | None
    fields: Mapping[str, Any]
    row: Mapping[str, Any]  # all of them, as the file names them

    @classmethod
    def of(cls, number: int, shape: shapely.Geometry | None, row: Mapping[str, Any]) -> "Feature":
        fields = {
            normalise_name(name): value
            for name, value in row.items()
            if value is not None and value == value and str(value).strip()  # GDAL's empty is NaN
        }
        return cls(number, shape, fields, row)


def number_in(value: Any) -> float:
    """The number in a field, which may be text with a decimal comma. NaN if there is none."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return math.nan


class Layer(ABC):
    """The layer `name` of a file, or its only one. It needs the first of any `fields`."""

    default_crs: str | None = None  # what the format prescribes for a file that states none

    def __init__(self, path: Path, name: str, fields: Mapping[str, type]) -> None:
        self.path, self._name, self._fields = path, name, fields

    def exists(self) -> bool:
        return self.path.exists()

    @abstractmethod
    def read(self) -> tuple[list[Feature], str | None]:
        """The features in their order, and the CRS if the file states one."""

    @abstractmethod
    def create(self, crs: str | None, sources: Sequence[Path]) -> None:
        """Make the layer, with all the fields. A new file is no more open than `sources`."""

    @abstractmethod
    def append(self, features: Sequence[NewFeature], numbers: Sequence[int] = ()) -> None:
        """Add all of these features, or none. Rising `numbers` are their former places."""

    @abstractmethod
    def remove(self, numbers: Sequence[int]) -> None:
        """Remove all of these features, or none."""

    def _require_few(self, count: int) -> None:
        if count > _MOST_FEATURES:
            raise FormatError(
                f"{self.path}: it has {count:,} features, and the limit is {_MOST_FEATURES:,}. "
                "Check that it is the right file."
            )

    def _read_with_gdal(
        self, source: str | bytes, layer: str | None = None
    ) -> tuple[list[Feature], str | None]:
        import pyogrio.raw  # slow to import, and GeoJSON needs none of it

        try:
            self._require_few(pyogrio.read_info(source, layer=layer)["features"])
            about, numbers, shapes, columns = pyogrio.raw.read(
                source, layer=layer, return_fids=True, datetime_as_string=True
            )
            rows = zip(numbers.tolist(), shapely.from_wkb(shapes), *columns, strict=True)
        except (
            pyogrio.errors.DataSourceError,
            pyogrio.errors.DataLayerError,
            shapely.errors.ShapelyError,
            UnicodeError,
        ) as error:
            raise FormatError(
                f"{self.path}: it cannot be read ({error}). If another program is saving it, try "
                "again. If not, export the layer again."
            ) from error
        features = [
            Feature.of(number, shape, dict(zip(about["fields"], values, strict=True)))
            for number, shape, *values in rows
        ]
        crs = None if "Undefined" in (about["crs"] or "")[:40] else about["crs"]
        return sorted(features, key=lambda feature: feature.number), crs
