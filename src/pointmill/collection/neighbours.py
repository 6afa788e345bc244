"""Finding which files of a batch are context for each other: adjacent tiles and flight lines.

Overlapping flight lines of one survey are told from copies and other years of one place.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from itertools import islice
from pathlib import Path

import numpy as np

from pointmill.cloud import FARTHEST, PointCloud, finite_points, scalar_field
from pointmill.errors import PointmillError
from pointmill.formats.projection import parse_crs
from pointmill.formats.source import Source
from pointmill.formats.vertical import systems_agree
from pointmill.geometry.rectangles import lone_squares, touching_pairs
from pointmill.geometry.squares import group_by_square
from pointmill.progress import log

_MOST_OVERLAP = 0.3  # of the smaller file; more means another scan of the same place
_FIELDS = ("point_source_id", "gps_time")
_DAY, _WEEK = 86_400, 604_800  # seconds
_LONGEST_SURVEY = 60  # days
_LONGEST_PASS = 3600  # seconds
_CELL, _STRAY_CELL, _MISALIGNED = 20.0, 8.0, 1.0  # metres
_GPS_START, _ADJUSTMENT = date(1980, 1, 6), 1e9  # LAS takes so many seconds off GPS time


@dataclass(frozen=True)
class BatchFile:
    """A file, its 2 x 2 bounds in plan, and the files of its batch that are context for it.

    `neighbours` lie next to it. `lines` overlap it, and are other flight lines of its survey.
    `rivals` are neither, such as another scan of the same place.
    """

    file: Source
    box: np.ndarray
    neighbours: dict[Path, np.ndarray] = field(default_factory=dict)
    lines: list[Source] = field(default_factory=list)
    rivals: list[Path] = field(default_factory=list)

    @property
    def context(self) -> list[Path]:
        return [*self.neighbours, *(line.path for line in self.lines)]

    @property
    def path(self) -> Path:
        return self.file.path


def find_neighbours(
    files: Sequence[Source], sensor: str, margin: float, reach: float, threads: int = 1
) -> dict[Path, BatchFile]:
    """Find each file's neighbours within `reach`, and the flight lines that overlap it.

    Files overlap if they do so by more than `margin`. This goes by the bounds in the headers. Where
    those are wrong, a file only goes without that context.
    """
    places = {file.path: BatchFile(file, file.claimed_bounds[:, :2].copy()) for file in files}
    if sensor == "indoor":  # each room may have a frame of its own, so bounds prove nothing
        return places
    flights = FlightCache(threads)
    if sensor == "aerial":
        piled = [
            sorted(pair, key=_area) for *pair, _, part in _pairs(places, 0) if part > _MOST_OVERLAP
        ]
        for place in {b.path: b for a, b in piled if _area(b) > 1.2 * _area(a)}.values():
            place.box[:] = _bounds_without_strays(place, threads)
    apart: dict[frozenset[str | None], tuple[Source, Source]] = {}  # a pair for each two systems
    for first, second, overlap, fraction in _pairs(places, reach):
        pair = first.file, second.file
        agree = systems_agree(*(systems := [file.georeference.wkt for file in pair]))
        are_lines = (
            agree and overlap > margin and sensor == "aerial" and flights.complementary(*pair)
        )
        if not agree:
            apart.setdefault(frozenset(systems), pair)
        for own, other in (first, second), (second, first):
            if are_lines:
                own.lines.append(other.file)
            elif agree and fraction < _MOST_OVERLAP:
                own.neighbours[other.path] = other.box
            else:
                own.rivals.append(other.path)
    for pair in apart.values():
        names = [(file.name, parse_crs(file.georeference.wkt or "").name) for file in pair]
        log.warning(
            "%s is in %s, and %s beside it is in %s, so such files are no context for each other.",
            *names[0],
            *names[1],
        )
    for place in places.values():  # a line and its copy count once
        place.lines[:] = {flights.flight(line): line for line in place.lines}.values()
    return places


def surfaces_of(places: Mapping[Path, BatchFile], reach: float | None) -> list[list[Path]]:
    """Group the files that make one surface, with no rivals among them.

    They are joined by context, or across a gap of up to `reach`.
    """

    def unlikeness(pair: tuple[Path, Path]) -> tuple[bool, bool]:
        first, second = (places[path].file for path in pair)
        return (
            first.reader.created != second.reader.created,
            first.path.parent != second.path.parent,
        )

    def join(pairs: Iterable[tuple[Path, Path]]) -> list[list[Path]]:
        for pair in sorted(pairs, key=unlikeness):
            small, large = sorted((groups[path] for path in pair), key=lambda group: len(group[0]))
            if small is not large and large[1].isdisjoint(small[0]):
                large[0].extend(small[0])
                large[1].update(small[1])
                groups.update(dict.fromkeys(small[0], large))
        return list({id(group): group[0] for group in groups.values()}.values())

    groups = {path: ([path], set(place.rivals)) for path, place in places.items()}
    surfaces = join((path, other) for path, place in places.items() for other in place.context)
    if reach is None:
        return surfaces
    wholes = {}
    for own in surfaces:
        corners = np.concatenate([places[path].box for path in own])
        wholes[own[0]] = replace(places[own[0]], box=np.array([corners.min(0), corners.max(0)]))
    return join(
        (first.path, second.path)
        for first, second, *_ in _pairs(wholes, reach)
        if systems_agree(first.file.georeference.wkt, second.file.georeference.wkt)
    )


def require_one_date(files: Sequence[Source], threads: int) -> None:
    """Refuse files that cover one place and were flown at different times."""
    places, flights = (
        {f.path: BatchFile(f, f.claimed_bounds[:, :2]) for f in files},
        FlightCache(threads),
    )
    for *pair, _, fraction in _pairs(places, 0):
        if fraction > _MOST_OVERLAP and _dates_apart(
            *(flights.flight(own.file, 1) for own in pair)
        ):
            first, second = (flights.flight(own.file) for own in pair)
            if (dates := _dates_apart(first, second)) and first.covers(second):
                raise PointmillError(
                    f"{pair[0].path} is of {dates[0]}, and {pair[1].path} is of {dates[1]} and "
                    "covers the same place. A product would mix the two, so run each by itself."
                )


def _dates_apart(first: "Flight", second: "Flight") -> tuple[date, date] | None:
    """The days of two flights, if they are too far apart for one survey."""
    if first.days and second.days:
        gap = max(first.days[0] - second.days[1], second.days[0] - first.days[1])
        return (first.days[0], second.days[0]) if gap.days > _LONGEST_SURVEY else None
    if (
        first.created
        and second.created
        and abs(first.created - second.created).days > _LONGEST_SURVEY
    ):
        return first.created, second.created
    return None


def _pairs(
    places: Mapping[Path, BatchFile], reach: float
) -> Iterator[tuple[BatchFile, BatchFile, float, float]]:
    """Each two files within reach, their overlap's narrow side, and its share of the smaller."""
    located = [p for p in places.values() if p.file.count and (np.abs(p.box) < FARTHEST).all()]
    located = [place for place in located if (place.box[1] > place.box[0]).all()]
    boxes = np.array([place.box for place in located]).reshape(-1, 2, 2)
    areas = np.ptp(boxes, axis=1).prod(axis=1)
    for index, others in touching_pairs(boxes + np.array([[-0.5], [0.5]]) * reach):
        low, high = boxes[index]
        sides = np.minimum(boxes[others, 1], high) - np.maximum(boxes[others, 0], low)
        fractions = sides.clip(min=0).prod(axis=1) / np.minimum(areas[others], areas[index])
        for other, side, fraction in zip(others, sides.min(axis=1), fractions, strict=True):
            yield located[index], located[other], side, fraction


def _area(place: BatchFile) -> float:
    return float(np.ptp(place.box, axis=0).prod())


def _bounds_without_strays(place: BatchFile, threads: int) -> np.ndarray:
    """The bounds of a file, read from its points. A stray may stretch them over other files."""
    rows = []
    with suppress(PointmillError):  # reported when the file's own turn comes
        for chunk in place.file.chunks([], threads):
            if len(xyz := chunk.xyz[finite_points(chunk.xyz)]):
                cells = group_by_square(xyz, _STRAY_CELL)
                ends = (
                    own.reduceat(xyz[cells.order, :2], cells.starts)
                    for own in (np.minimum, np.maximum)
                )
                rows.append(np.column_stack([cells.squares, cells.counts, *ends]))
        table = np.concatenate(rows or [np.concatenate([[0, 0, 1], place.box.ravel()])[None]])
        table = table[~lone_squares(table[:, :2], table[:, 2])]
        return np.array([table[:, 3:5].min(axis=0), table[:, 5:].max(axis=0)])
    return place.box


@dataclass(frozen=True)
class Flight:
    """When a file's points were taken, and on which lines, as far as it says."""

    lines: frozenset[float]
    times: tuple[float, float] | None  # the first and the last GPS time
    created: date | None
    lows: dict[complex, float] = field(default_factory=dict, compare=False)  # z, by cell

    @classmethod
    def of(cls, chunks: Iterable[PointCloud], created: date | None) -> "Flight":
        lines, ends, lows = set[float](), [], dict[complex, float]()
        for chunk in chunks:
            if len(xyz := chunk.xyz[finite_points(chunk.xyz)]):
                cells = group_by_square(xyz, _CELL)
                own = np.minimum.reduceat(xyz[cells.order, 2], cells.starts).tolist()
                for cell, low in zip((cells.squares @ [1, 1j]).tolist(), own, strict=True):
                    lows[cell] = min(low, lows.get(cell, low))
            if "point_source_id" in chunk.fields:
                lines.update(np.unique(scalar_field(chunk, "point_source_id")).tolist())
            if "gps_time" in chunk.fields:
                times = scalar_field(chunk, "gps_time")
                if len(times := times[np.isfinite(times) & (times != 0)]):
                    ends += [float(times.min()), float(times.max())]
        return cls(frozenset(lines - {0}), (min(ends), max(ends)) if ends else None, created, lows)

    @property
    def is_dated(self) -> bool:
        """Whether its times give a date, and not seconds of some week in any year."""
        return self.times is not None and not 0 <= self.times[0] <= _WEEK

    @property
    def days(self) -> tuple[date, date] | None:
        """The first and the last day of the flight, if its times give those."""
        if not (self.times and self.is_dated and np.abs(self.times).max() < 3 * _ADJUSTMENT):
            return None
        first, last = (time + _ADJUSTMENT * (time < 0.9 * _ADJUSTMENT) for time in self.times)
        return _GPS_START + timedelta(seconds=first), _GPS_START + timedelta(seconds=last)

    def covers(self, other: "Flight") -> bool:
        """Whether the two have points in much the same places, and are not one cloud's copies."""
        common = self.lows.keys() & other.lows.keys()
        differ = any(abs(self.lows[cell] - other.lows[cell]) > 0.01 for cell in common)
        return differ and len(common) > _MOST_OVERLAP * min(len(self.lows), len(other.lows))

    def complements(self, other: "Flight") -> bool:
        """Whether the two have different points of one survey."""
        other_lines = bool(self.lines and other.lines) and self.lines.isdisjoint(other.lines)
        gap = None
        if self.times and other.times:
            gap = max(self.times[0] - other.times[1], other.times[0] - self.times[1])
        if gap is not None and self.is_dated and other.is_dated:
            return gap <= _LONGEST_SURVEY * _DAY and (gap > 0 or other_lines)
        if self.is_dated != other.is_dated:
            return False
        if (
            self.created
            and other.created
            and abs(self.created - other.created).days > _LONGEST_SURVEY
        ):
            return False
        if self.lines or other.lines:
            return other_lines and len(self.lines) == len(other.lines) == 1
        passes = [last - first for first, last in filter(None, [self.times, other.times])]
        return gap is not None and gap > 0 and max(passes) <= _LONGEST_PASS

    def lies_on(self, other: "Flight") -> bool:
        """Whether the two cover some common ground, at one height."""
        gaps = [abs(self.lows[c] - other.lows[c]) for c in self.lows.keys() & other.lows.keys()]
        return bool(gaps and np.quantile(gaps, 0.25) < _MISALIGNED)


class FlightCache:
    """The flights of a batch's files. A file is read whole only if its start leaves a chance."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._flights: dict[tuple[str, int | None], Flight] = {}

    def complementary(self, first: Source, second: Source) -> bool:
        if not self.flight(first, 1).complements(self.flight(second, 1)):
            return False
        ours, theirs = self.flight(first), self.flight(second)
        return ours.complements(theirs) and ours.lies_on(theirs)

    def flight(self, file: Source, chunks: int | None = None) -> Flight:
        """The flight of a file, judged from so many of its chunks, or from all."""
        if (file.name, chunks) not in self._flights:
            fields = [name for name in _FIELDS if name in file.fields]
            clouds = (
                islice(file.chunks(fields, self._threads), chunks) if fields or not chunks else []
            )
            try:
                flight = Flight.of(clouds, file.reader.created)
            except PointmillError:  # reported when the file's own turn comes
                flight = Flight(frozenset(), None, None)
            self._flights[file.name, chunks] = (
                flight if chunks is None else replace(flight, lows={})
            )
        return self._flights[file.name, chunks]
