"""Telling overlapping flight lines of one survey from copies and other years of one place."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import islice

import numpy as np

from pointmill.cloud import PointCloud, finite_points, numbers
from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.geometry.squares import group_by_square

_FIELDS = ("point_source_id", "gps_time")
_DAY, _WEEK = 86_400, 604_800  # seconds
_LONGEST_SURVEY = 60  # days
_LONGEST_PASS = 3600  # seconds
_CELL, _MISALIGNED = 20.0, 1.0  # metres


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
                lines.update(np.unique(numbers(chunk, "point_source_id")).tolist())
            if "gps_time" in chunk.fields:
                times = numbers(chunk, "gps_time")
                if len(times := times[np.isfinite(times) & (times != 0)]):
                    ends += [float(times.min()), float(times.max())]
        return cls(frozenset(lines - {0}), (min(ends), max(ends)) if ends else None, created, lows)

    @property
    def is_dated(self) -> bool:
        """Otherwise its times are seconds of some week, which could be in any year."""
        return self.times is not None and not 0 <= self.times[0] <= _WEEK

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
        """Whether the two share some ground, at one height."""
        gaps = [abs(self.lows[c] - other.lows[c]) for c in self.lows.keys() & other.lows.keys()]
        return bool(gaps and np.quantile(gaps, 0.25) < _MISALIGNED)


class FlightLog:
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
        """From so many of its chunks, or from all."""
        if (file.name, chunks) not in self._flights:
            fields = [name for name in _FIELDS if name in file.fields]
            clouds = islice(file.chunks(fields, self._threads), chunks) if fields else []
            try:
                flight = Flight.of(clouds, file.reader.created)
            except PointmillError:  # reported when the file's own turn comes
                flight = Flight(frozenset(), None, None)
            self._flights[file.name, chunks] = (
                flight if chunks is None else replace(flight, lows={})
            )
        return self._flights[file.name, chunks]
