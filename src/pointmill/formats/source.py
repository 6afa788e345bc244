"""`Source`, a cloud of any format as the tasks see it: in metres, with z up and class codes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pointmill.addresses import path_named
from pointmill.cloud import PointCloud, class_codes, finite_points
from pointmill.crs import DEGREE, Crs, Units, parse_up
from pointmill.errors import AssumptionError, FormatError, LabelError, PointmillError
from pointmill.formats.georeferencing import Georeference
from pointmill.formats.projection import (
    GEOCENTRIC,
    ToMetres,
    distorts_at,
    plan_of,
    require_crs,
    to_degrees,
)
from pointmill.formats.protocol import Reader, Reading
from pointmill.formats.schema import normalise_name
from pointmill.formats.writing import ResultWriter
from pointmill.outputs import Output
from pointmill.progress import log, notice
from pointmill.storage import file_stamp

_SLOW_SCAN = 5_000_000  # points
_LEICA_DARKEST = -2048
_WIDEST_DECIBELS = 100


@dataclass(frozen=True)
class Measures:
    """The point count, bounds and intensity range of a file."""

    count: int
    bounds: np.ndarray  # 2 x 3, as stored
    darkest: float  # the least intensity, or 0 unless several values are negative
    brightest: float

    def positive(self, intensity: np.ndarray) -> np.ndarray:
        """Intensity on a scale that starts above 0, from Leica's signed one or from decibels.

        A lone negative value, such as -1 or -9999, marks a missing one, and stays.
        """
        if self.darkest == 0:
            return intensity
        values = intensity.astype(np.float32)
        if max(-self.darkest, self.brightest) <= _WIDEST_DECIBELS:
            return np.asarray(10 ** (values / 10))
        return values + (1 - min(self.darkest, _LEICA_DARKEST))


def measure(reader: Reader) -> Measures:
    """Measure a file in one pass over its points."""
    count, bounds = 0, np.full((2, 3), np.nan)
    negatives, brightest = set[float](), 0.0
    for cloud in reader.chunks(["intensity"], 1):
        if count <= _SLOW_SCAN < count + len(cloud):
            log.info("Measuring %s, whose header does not give its extent", reader.name)
        count += len(cloud)
        if len(xyz := cloud.xyz[finite_points(cloud.xyz)]):
            bounds[0] = np.fmin(bounds[0], [axis.min() for axis in xyz.T])
            bounds[1] = np.fmax(bounds[1], [axis.max() for axis in xyz.T])
        intensity = cloud.fields.get("intensity")
        if intensity is not None and intensity.dtype.kind in "if":
            intensity = intensity[np.isfinite(intensity)]
            brightest = max(brightest, float(intensity.max(initial=0)))
            negatives.update(np.unique(intensity[intensity < 0])[:3].tolist())
    return Measures(count, bounds, _darkest(sorted(negatives)), brightest)


def _darkest(negatives: list[float]) -> float:
    """The least of the sorted negative intensities, or 0 if they only mark missing values."""
    if len(negatives) > 1 and negatives[0] < _LEICA_DARKEST <= negatives[1]:
        negatives = negatives[1:]  # a marker such as -9999, beside a signed scale
    return float(negatives[0]) if len(negatives) > 1 else 0.0


_USUAL_LABELS = ("label", "labels", "semantic", "semclass", "semanticlabel")
USUAL_INSTANCES = ("instance", "instances", "instance_label", "instance_id")


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading files: units, axes, CRS, columns and the label field."""

    units: Units | None = None
    columns: tuple[str, ...] | None = None
    label_field: str | None = None
    labelled: bool = False  # whether a field such as `label` may stand in for the classification
    up: str | None = None  # one of `UP_AXES`
    crs: Crs | None = None  # for files that state none

    @classmethod
    def of(
        cls,
        units: str | None = None,
        columns: str | Sequence[str] | None = None,
        label_field: str | None = None,
        labelled: bool = False,
        *,
        up: str | None = None,
        crs: object = None,
    ) -> "ReadOptions":
        """Parse the options as the command line and the API take them."""
        names = columns.replace(",", " ").split() if isinstance(columns, str) else columns
        parsed = None if units is None else Units.parse(units)
        axis = None if up is None else parse_up(up)
        system = None if crs is None else require_crs(crs)
        return cls(parsed, tuple(names) if names else None, label_field, labelled, axis, system)

    def for_results(self) -> "ReadOptions":
        """These hints for a classified copy, which names its own columns."""
        return replace(self, columns=None, label_field=None)


class Source:
    """An open cloud, read in metres and with class codes. `reader` has the points as stored."""

    def __init__(self, reader: Reader, hints: ReadOptions, whole: "Source | None" = None) -> None:
        self.whole = whole  # the input, if this is a part of it or is in another CRS
        self.reader, self.hints, self.name = reader, hints, reader.name
        self.absolute_path = self.path.absolute()  # a worker has another working folder
        self.label_field = _label_field(reader, hints)
        self.fields = reader.fields
        if self.label_field and "classification" not in reader.fields:
            self.fields += ("classification",)

    @property
    def path(self) -> Path:
        """The path as it was given. A cloud in memory has none."""
        return path_named(self.name)

    @property
    def has_las_codes(self) -> bool:
        """Whether the labels mean what LAS says. A field such as `label` has codes of its own."""
        return self.label_field == "classification"

    @property
    def instance_field(self) -> str | None:
        """The field that numbers the labelled objects, if there is one."""
        return next((f for name in USUAL_INSTANCES for f in self.fields_named(name)), None)

    @cached_property
    def georeference(self) -> Georeference:
        return Georeference.of(self.reader, self.hints.crs)

    @property
    def crs(self) -> Crs:
        return self.georeference.crs

    @property
    def units(self) -> Units:
        return self.hints.units or self.crs.units or Units()

    @property
    def has_units(self) -> bool:
        """Whether the file or the user has stated the units."""
        return bool(self.hints.units or self.crs.units)

    @property
    def up(self) -> str:
        return self.hints.up or self.crs.up or "z"

    def require_known_units(self) -> None:
        """Refuse an unreadable CRS, which may well be in feet, unless the units are stated."""
        if self.crs.unreadable and not self.has_units:
            raise AssumptionError(
                f"{self.name}: its CRS is unreadable, so its units are unknown. Give the CRS with "
                "--crs, or the units with --units."
            )

    def identity(self) -> str:
        """A cache key that changes when the points do, or their `.prj`."""
        prj = self.georeference.file
        return self.reader.identity() + (f" {file_stamp(prj)}" if prj else "")

    def fields_named(self, name: str) -> list[str]:
        """The fields that are some spelling of `name`, as `GpsTime` is of `gps_time`."""
        return [
            field for field in self.reader.fields if normalise_name(field) == normalise_name(name)
        ]

    @property
    def count(self) -> int:
        """The number of points. This takes a pass over a file whose header lacks it."""
        return self._measures.count if self.reader.count is None else self.reader.count

    @cached_property
    def claimed_bounds(self) -> np.ndarray:
        """The 2 x 3 bounds in metres, from a header that may be wrong or else from a pass."""
        return self.to_metres.bounds(self.stored_bounds)

    @property
    def stored_plan(self) -> np.ndarray:
        """The 2 x 2 horizontal part of `claimed_bounds`, in the file's own coordinates."""
        return plan_of(self.stored_bounds, self.up)

    @cached_property
    def to_metres(self) -> ToMetres:
        if self.units.horizontal == GEOCENTRIC:
            raise FormatError(
                f"{self.name}: its coordinates are geocentric, so z does not point up. Project it "
                "first or, if its CRS is wrong, give --units."
            )
        units, projection = self.units, self.crs.distorting
        if projection and self.crs.units and self.crs.units.horizontal == units.horizontal:
            x, y = plan_of(self.sample_position, self.up)
            if distorts_at(projection, x, y):
                longitude = to_degrees(projection, x, y)[0]
                return ToMetres(units, self.up, round(float(longitude)), projection)
        if units.horizontal != DEGREE:
            return ToMetres(units, self.up)
        longitude, latitude = plan_of(self.sample_position, self.up)
        if abs(longitude) > 360 or abs(latitude) > 90:
            raise FormatError(
                f"{self.name}: x = {longitude:.10g}, y = {latitude:.10g} is no longitude and "
                "latitude, though it is said to be in degrees. Give its true units with --units."
            )
        return ToMetres(units, self.up, round((longitude + 180) % 360 - 180))

    def stored_chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        """Read chunks in the file's units. `classification`, if asked for and there, is uint8."""
        return (
            self._with_class_codes(c, fields)
            for c in self.reader.chunks(self._stored_fields(fields), threads)
        )

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        """Read chunks in metres, with z up."""
        return map(self._in_metres, self.stored_chunks(fields, threads))

    def reading(
        self,
        fields: Collection[str],
        threads: int,
        *on_stored: Callable[[PointCloud], None],
    ) -> Reading:
        """Start a pass like `chunks`, with a writer that takes its format from the suffix.

        Each of `on_stored` sees each chunk in the file's own coordinates.
        """

        def convert(chunk: PointCloud) -> PointCloud:
            for take in on_stored:
                take(chunk)
            return self._in_metres(self._with_class_codes(chunk, fields))

        reading = self.reader.reading(self._stored_fields(fields), threads)
        write = partial(self._writer.write, rewrite=reading.write, threads=threads)
        return Reading(map(convert, reading.chunks), write)

    def copy_to(self, output: Output, threads: int) -> None:
        """Write the points as they are, in the format that the output's name gives."""
        self._writer.copy(output, threads)

    def hold(self, fields: Collection[str] | None) -> None:
        """As `Reader.hold`."""
        self.reader.hold(fields and self._stored_fields(fields))

    def check_output(self, output: Output, codes: Collection[int]) -> None:
        """Check that the output can hold these class codes, and warn of what it drops."""
        self._writer.check(output, codes)

    def assumptions(self) -> list[tuple[str, str]]:
        """What had to be guessed, each with the cloud's name, for `log_assumptions`."""
        guesses = list(self.reader.assumptions)
        if not (self.has_units or self.reader.in_memory):
            guesses.append(
                "no CRS, so coordinates are taken as metres. If they are not, give --units."
            )
        return [(self.name, assumption) for assumption in guesses]

    @cached_property
    def _writer(self) -> ResultWriter:
        return ResultWriter(self.reader, self.georeference, self.absolute_path)

    @cached_property
    def sample_position(self) -> np.ndarray:
        """A stored position among the points, since a header's bounds may be wrong or missing."""
        if self.reader.is_remote and np.ptp(self.stored_bounds, axis=0).any():
            return np.asarray(self.stored_bounds.mean(axis=0))  # so that no point is fetched
        clouds = (cloud[finite_points(cloud.xyz)] for cloud in self.reader.chunks((), 1))
        first = next(filter(len, clouds), None)
        return np.median(first.xyz, axis=0) if first else np.zeros(3)

    @property
    def stored_bounds(self) -> np.ndarray:
        claimed = self.reader.claimed_bounds
        return self._measures.bounds if claimed is None else claimed

    @cached_property
    def _measures(self) -> Measures:
        return measure(self.reader)

    def _stored_fields(self, fields: Collection[str]) -> list[str]:
        labels = [self.label_field] if self.label_field and "classification" in fields else []
        return [name for name in fields if name != "classification"] + labels

    def _with_class_codes(self, cloud: PointCloud, fields: Collection[str]) -> PointCloud:
        if not (self.label_field and "classification" in fields):
            return cloud
        try:
            codes = class_codes(cloud, self.label_field)
        except PointmillError as error:
            raise LabelError(f"{self.name}: {error}") from None
        return PointCloud(cloud.xyz, {**cloud.fields, "classification": codes})

    def _in_metres(self, cloud: PointCloud) -> PointCloud:
        fields = dict(cloud.fields)
        intensity = fields.get("intensity")
        if intensity is not None and intensity.dtype.kind in "if":
            is_settled = len(cloud) == self.reader.count and not (intensity < 0).any()
            fields["intensity"] = intensity if is_settled else self._measures.positive(intensity)
        return PointCloud(self.to_metres(cloud.xyz), fields)


def log_assumptions(assumptions: Iterable[tuple[str, str]]) -> None:
    """Log one notice for each kind of assumption, however many files it concerns."""
    owners = defaultdict(list)
    for name, assumption in assumptions:
        owners[assumption].append(name)
    for assumption, names in owners.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notice("%s%s: %s", names[0], more, assumption)


def _label_field(reader: Reader, hints: ReadOptions) -> str | None:
    if hints.label_field in reader.fields:
        return hints.label_field
    fields = {normalise_name(name): name for name in reversed(reader.fields)}
    if hints.label_field is None:
        if "classification" in reader.fields:
            return "classification"
        usual = _USUAL_LABELS if hints.labelled else ()
        return next((fields[name] for name in usual if name in fields), None)
    wanted = normalise_name(hints.label_field)
    if wanted in fields:
        return fields[wanted]
    if wanted == "class" and "classification" in fields:  # it was renamed on reading
        return fields["classification"]
    raise LabelError(
        f"{reader.name}: it has no field {hints.label_field!r}. Give --label-field one of its "
        f"fields: {', '.join(reader.fields) or 'it has none'}."
    )
