"""A cloud of any format as the tasks see it: in metres, with class codes, and ready to be saved."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud, class_codes, finite_points
from pointmill.crs import DEGREE, Crs, Units, parse_up
from pointmill.errors import FormatError, LabelError, PointmillError
from pointmill.formats.conversion import convert
from pointmill.formats.projection import GEOCENTRIC, ToMetres, require_crs
from pointmill.formats.protocol import Reader, Reading, Update
from pointmill.formats.schema import plain
from pointmill.formats.table import creator_for
from pointmill.outputs import Output
from pointmill.progress import log

_USUAL_LABELS = ("label", "labels", "semantic", "semclass", "semanticlabel")
_SLOW_SCAN = 5_000_000  # points


@dataclass(frozen=True)
class Hints:
    """What the user says about files, where they do not say it themselves or have it wrong."""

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
    ) -> "Hints":
        names = columns.replace(",", " ").split() if isinstance(columns, str) else columns
        parsed = None if units is None else Units.parse(units)
        axis = None if up is None else parse_up(up)
        system = None if crs is None else require_crs(crs)
        return cls(parsed, tuple(names) if names else None, label_field, labelled, axis, system)


class Source:
    """`reader` has the points as they are stored."""

    def __init__(self, reader: Reader, hints: Hints) -> None:
        self.reader, self.hints, self.name = reader, hints, reader.name
        self.label_field = _label_field(reader, hints)
        self.fields = reader.fields
        if self.label_field and "classification" not in reader.fields:
            self.fields += ("classification",)

    @property
    def path(self) -> Path:
        """As it was given. A cloud in memory has none."""
        return Path(self.name)

    @property
    def has_las_codes(self) -> bool:
        """Whether the labels mean what LAS says. A field such as `label` has codes of its own."""
        return self.label_field == "classification"

    @cached_property
    def crs(self) -> Crs:
        return self.reader.crs()

    @property
    def units(self) -> Units:
        return self.hints.units or self.crs.units or Units()

    @property
    def count(self) -> int:
        """Takes a pass over a file whose header does not have it."""
        return self._measures[0] if self.reader.count is None else self.reader.count

    @cached_property
    def claimed_bounds(self) -> np.ndarray:
        """2 x 3, in metres. A header may have them wrong; if it has none, they take a pass."""
        return self.to_metres.bounds(self._stored_bounds)

    @cached_property
    def to_metres(self) -> ToMetres:
        if self.units.horizontal == GEOCENTRIC:
            raise FormatError(
                f"{self.name}: its coordinates are geocentric, so z does not point up. Project it "
                "first or, if its CRS is wrong, give --units."
            )
        if self.units.horizontal != DEGREE:
            return ToMetres(self.units)
        clouds = (cloud[finite_points(cloud.xyz)] for cloud in self.reader.chunks((), 1))
        first = next(filter(len, clouds), None)
        longitude, latitude = np.median(first.xyz[:, :2], axis=0) if first else (0.0, 0.0)
        if abs(longitude) > 360 or abs(latitude) > 90:
            raise FormatError(
                f"{self.name}: x = {longitude:.10g}, y = {latitude:.10g} is no longitude and "
                "latitude, though it is said to be in degrees. Give its true units with --units."
            )
        return ToMetres(self.units, round((longitude + 180) % 360 - 180))

    def stored_chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        """In the file's units. `classification`, if asked for and there, is uint8."""
        return (self._coded(c, fields) for c in self.reader.chunks(self._stored(fields), threads))

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        return map(self._metric, self.stored_chunks(fields, threads))

    def reading(self, fields: Collection[str], threads: int) -> Reading:
        """Like `chunks`, with a writer that takes its format from the suffix of the path."""
        reading = self.reader.reading(self._stored(fields), threads)

        def write(output: Output, updates: Iterator[Update]) -> None:
            if output.suffix in self.reader.rewrites:
                reading.write(output, updates)
            else:
                convert(self.reader, creator_for(output.path), output, updates, threads)

        return Reading((self._metric(self._coded(c, fields)) for c in reading.chunks), write)

    def check_output(self, path: Path, codes: Collection[int]) -> None:
        """Raise if `path` could not be written with these class codes."""
        if path.suffix.lower() in self.reader.rewrites:
            self.reader.check_rewrite(codes)
        else:
            creator_for(path)

    def assumptions(self) -> list[tuple[str, str]]:
        """What had to be guessed, each with the cloud's name, for `tell_assumptions`."""
        found = list(self.reader.assumptions)
        if not (self.hints.units or self.crs.units):
            degrees = _looks_geographic(self._stored_bounds)
            remedy = "They look like degrees; if so," if degrees else "If they are not,"
            option = "--units degree" if degrees else "--units"
            found.append(f"no CRS, so coordinates are taken as metres. {remedy} give {option}.")
        return [(self.name, assumption) for assumption in found]

    @property
    def _stored_bounds(self) -> np.ndarray:
        claimed = self.reader.claimed_bounds
        return self._measures[1] if claimed is None else claimed

    @cached_property
    def _measures(self) -> tuple[int, np.ndarray]:
        count, bounds = 0, np.full((2, 3), np.nan)
        for cloud in self.reader.chunks((), 1):
            if count <= _SLOW_SCAN < count + len(cloud):
                log.info("Measuring %s, whose header does not give its extent", self.name)
            count += len(cloud)
            if len(xyz := cloud.xyz[finite_points(cloud.xyz)]):
                bounds[0] = np.fmin(bounds[0], [axis.min() for axis in xyz.T])
                bounds[1] = np.fmax(bounds[1], [axis.max() for axis in xyz.T])
        return count, bounds

    def _stored(self, fields: Collection[str]) -> list[str]:
        labels = [self.label_field] if self.label_field and "classification" in fields else []
        return [name for name in fields if name != "classification"] + labels

    def _coded(self, cloud: PointCloud, fields: Collection[str]) -> PointCloud:
        if not (self.label_field and "classification" in fields):
            return cloud
        try:
            codes = class_codes(cloud, self.label_field)
        except PointmillError as error:
            raise LabelError(f"{self.name}: {error}") from None
        return PointCloud(cloud.xyz, {**cloud.fields, "classification": codes})

    def _metric(self, cloud: PointCloud) -> PointCloud:
        return replace(cloud, xyz=self.to_metres(cloud.xyz))


def tell_assumptions(assumptions: Iterable[tuple[str, str]]) -> None:
    """One notice for each kind, however many files it concerns."""
    owners = defaultdict(list)
    for name, assumption in assumptions:
        owners[assumption].append(name)
    for assumption, names in owners.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        log.info("%s%s: %s", names[0], more, assumption)


def _looks_geographic(bounds: np.ndarray) -> bool:
    width, depth, height = bounds[1] - bounds[0]
    return bool(np.abs(bounds[:, :2]).max() <= 360 and max(width, depth) < 0.5 and height > 5)


def _label_field(reader: Reader, hints: Hints) -> str | None:
    if hints.label_field in reader.fields:
        return hints.label_field
    fields = {plain(name): name for name in reversed(reader.fields)}
    if hints.label_field is None:
        if "classification" in reader.fields:
            return "classification"
        usual = _USUAL_LABELS if hints.labelled else ()
        return next((fields[name] for name in usual if name in fields), None)
    wanted = plain(hints.label_field)
    if wanted in fields:
        return fields[wanted]
    if wanted == "class" and "classification" in fields:  # it was renamed on reading
        return fields["classification"]
    raise LabelError(
        f"{reader.name}: it has no field {hints.label_field!r}. Give --label-field one of its "
        f"fields: {', '.join(reader.fields) or 'it has none'}."
    )
