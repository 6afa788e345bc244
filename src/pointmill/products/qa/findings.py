"""What a check has measured in a survey, put together from its blocks. Lengths are in metres."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import compress
from pathlib import Path
from typing import cast

import numpy as np
import shapely

from pointmill.cloud import CONFIDENCE
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import Role
from pointmill.collection.frame import Frame
from pointmill.collection.run import Parts
from pointmill.formats import open_cloud
from pointmill.formats.fixes import Fix
from pointmill.formats.source import ReadOptions, Source
from pointmill.geometry.shapes import joined, touching, unpacked
from pointmill.products.doubts import places
from pointmill.products.doubts.odds import KINDS as DOUBTS
from pointmill.products.doubts.odds import MISSED
from pointmill.products.qa.checkpoints import Checkpoints
from pointmill.products.qa.limits import Limits
from pointmill.products.qa.overview import Overview
from pointmill.products.qa.stage import Check
from pointmill.products.qa.strips import Overlap, overlaps_in
from pointmill.products.run import ProductRun

_SMALLEST_UNSURE = 25.0  # square metres
_MOST_NAMED = 3  # files, for one place
_WORST = {("checkpoint",): 8, ("strips",): 4, ("void",): 6, DOUBTS: 15, ("spike", "pit"): 6}
_NOTES = {
    "spike": "Ground stands {:.1f} m above its surroundings.",
    "pit": "Ground lies {:.1f} m under its surroundings.",
    "void": "No first returns on {:,.0f} m².",
    "unsure": "The model was unsure on {:,.0f} m².",
}
_SMALL = "doubts", "doubts_ends", "doubts table", "unsure", "unsure_ends", "spike", "pit", "lines"
_TALLIES = "differences", "checkpoints", "codes", "unnumbered", "seen"


@dataclass(frozen=True)
class Issue:
    """A place to look at."""

    kind: str
    shape: shapely.Geometry
    size: float  # a height or an area
    note: str
    score: float = math.nan  # how likely a doubt about classes is to be right
    fix: Fix | None = None
    files: str = ""
    number: int = 0

    @classmethod
    def plain(cls, kind: str, shape: shapely.Geometry, size: float) -> "Issue":
        return cls(kind, shape, size, _NOTES[kind].format(size))


@dataclass(frozen=True)
class CheckedFile:
    name: str  # with as much of its folder as tells it from the others
    source: Source
    bounds: np.ndarray | None  # 2 x 2, of its points if it has any
    part: Overview | None  # of the survey's, within those
    points: int
    codes: np.ndarray

    @property
    def has_confidence(self) -> bool:
        return CONFIDENCE in self.source.fields


@dataclass(frozen=True)
class Accuracy:
    """The checkpoints, with the terrain's height less that of each. That is NaN off the terrain."""

    points: Checkpoints
    errors: np.ndarray
    is_vegetated: np.ndarray

    def errors_in(self, *covers: bool) -> np.ndarray:
        return np.asarray(self.errors[np.isin(self.is_vegetated, covers) & ~np.isnan(self.errors)])

    def are_wrong(self, limits: Limits) -> np.ndarray:
        blunder, hidden = (own or np.inf for own in (limits.blunder, limits.checkpoints_vegetated))
        return np.asarray(np.abs(self.errors) > np.where(self.is_vegetated, hidden, blunder))


@dataclass(frozen=True)
class Findings:
    frame: Frame
    check: Check
    limits: Limits
    files: Sequence[CheckedFile]
    failed: Sequence[str]
    overview: Overview
    codes: np.ndarray  # the points of each, and those that are not withheld
    unnumbered: int  # points with no return number
    lines: np.ndarray  # the numbers of the flight lines
    overlaps: Sequence[Overlap]
    accuracy: Accuracy
    absent: float  # square metres of voids that lie beyond the overview's own
    places: Sequence[Issue]  # all but those of checkpoints and flight lines

    @classmethod
    def of(
        cls, run: ProductRun, check: Check, limits: Limits, blocks: Parts, points: Checkpoints
    ) -> "Findings":
        parts, bounds = list(blocks.each(*_SMALL, *_TALLIES)), run.survey.bounds
        if not (expected := shapely.from_wkb(check.coverage.expected)).is_empty:
            corners = np.vstack(
                [bounds[: 0 if check.coverage.is_area else 2], np.reshape(expected.bounds, (2, 2))]
            )
            bounds = np.array([corners.min(axis=0), corners.max(axis=0)])
        overview = Overview.empty((bounds // check.shrink).astype(np.int64))
        for part in blocks.each("first", "overview"):
            overview.add(Overview(part["first"], part["overview"]))
        voids, absent = check.coverage.voids(blocks, run.water)
        heights, seems = reduce(np.fmax, (part["checkpoints"] for part in parts))
        covers = [
            own if said is None else said
            for own, said in zip(seems == 1, points.covers, strict=True)
        ]
        issues = [*_doubts(parts, run.survey.roles), *_faults(parts, voids)]
        is_kept = run.inside(np.array([own.shape for own in issues], object))
        is_kept |= np.array([own.kind == "void" for own in issues], bool) & check.coverage.is_area
        codes = np.sum([part["codes"] for part in parts], axis=0)
        return cls(
            frame=run.frame,
            check=check,
            limits=limits,
            files=list(_files(run, overview, check.shrink)),
            failed=[own.error for own in run.catalog.outcomes.values() if own.error],
            overview=overview,
            codes=np.array([*map(run.style.mapped, codes)]),
            unnumbered=int(sum(part["unnumbered"] for part in parts)),
            lines=np.unique(np.concatenate([part["lines"] for part in parts])),
            overlaps=overlaps_in(parts),
            accuracy=Accuracy(points, heights - points.xyz[:, 2], np.array(covers, bool)),
            absent=absent,
            places=[*compress(issues, is_kept)],
        )

    @cached_property
    def worst(self) -> list[Issue]:
        """The first few places of each kind."""
        worst = []
        for kinds, most in _WORST.items():
            own = [issue for issue in self._every if issue.kind in kinds]
            worst += (own if kinds == DOUBTS else sorted(own, key=lambda i: -i.size))[:most]
        return worst

    @cached_property
    def issues(self) -> list[Issue]:
        """Every place, numbered in the order in which to look at them: the `worst` come first."""
        listed = {*map(id, self.worst)}
        issues = [*self.worst, *(own for own in self._every if id(own) not in listed)]
        files = [own for own in self.files if own.bounds is not None]
        tree = shapely.STRtree(
            [shapely.box(*np.ravel(cast(np.ndarray, own.bounds))) for own in files]
        )
        shapes = np.array([own.shape for own in issues], object)
        names: list[list[str]] = [[] for _ in issues]
        for issue, file in sorted(tree.query(shapes, "dwithin", 1.5).T.tolist()):
            names[issue].append(files[file].name)
        return [
            replace(issue, number=number, files=some_of(own))
            for number, (issue, own) in enumerate(zip(issues, names, strict=True), 1)
        ]

    def of_kind(self, *kinds: str) -> list[Issue]:
        return [issue for issue in self.issues if issue.kind in kinds]

    @cached_property
    def _every(self) -> list[Issue]:
        return [*self._wrong_checkpoints(), *self._wrong_overlaps(), *self.places]

    def _wrong_checkpoints(self) -> Iterator[Issue]:
        points, errors = self.accuracy.points, self.accuracy.errors
        wrong = np.flatnonzero(self.accuracy.are_wrong(self.limits))
        for n in wrong[np.argsort(-np.abs(errors[wrong]), kind="stable")].tolist():
            side = "above" if errors[n] > 0 else "under"
            note = f"The terrain lies {abs(errors[n]):.2f} m {side} checkpoint {points.names[n]}."
            yield Issue("checkpoint", shapely.Point(points.xyz[n, :2]), abs(errors[n]), note)

    def _wrong_overlaps(self) -> Iterator[Issue]:
        for own in (own for own in self.overlaps if own.rms > (self.limits.strips or np.inf)):
            note = f"Flight lines {own.lines[0]} and {own.lines[1]} differ by {own.rms:.2f} m."
            yield Issue("strips", shapely.Point(own.place), own.rms, note)


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _files(run: ProductRun, overview: Overview, cell: int) -> Iterator[CheckedFile]:
    """Those that are delivered."""
    if run.cut:
        for path, tally in run.cut.tiles.items():
            file = open_cloud(path, ReadOptions(run.frame.units))
            bounds = file.claimed_bounds[:, :2] if tally.count else None
            part = None if bounds is None else overview.within((bounds // cell).astype(np.int64))
            yield CheckedFile(path.name, file, bounds, part, tally.count, tally.codes)
        return
    files = {path: own for path, own in run.files.items() if path not in run.catalog.context}
    uses = Counter(file.path.name for file in files.values())
    for path, file in sorted(files.items(), key=lambda item: (item[1].path.name, item[0])):
        name = file.path.name if uses[file.path.name] == 1 else Path(file.name).as_posix()
        if (own := run.survey.summaries.get(path)) is None:
            yield CheckedFile(name, file, None, None, 0, np.zeros(256, np.int64))
        else:
            part = overview.within((own.bounds // cell).astype(np.int64))
            yield CheckedFile(name, file, own.bounds, part, own.points, own.codes)


def _doubts(parts: Sequence[Arrays], roles: np.ndarray) -> Iterator[Issue]:
    """A survey with no class for plants or buildings has missed no building."""
    has_buildings = roles[Role.BUILDING] or roles[Role.VEGETATION]
    kinds = [kind for kind in range(len(DOUBTS)) if has_buildings or kind != MISSED]
    for own in places.doubts_in(parts, float(sum(part["seen"] for part in parts)), kinds):
        yield Issue(own.kind, own.fix.shape, own.fix.shape.area, own.reason, own.score, own.fix)


def _faults(parts: Sequence[Arrays], voids: Sequence[shapely.Geometry]) -> list[Issue]:
    issues = [Issue.plain("void", shape, shape.area) for shape in voids]
    for kind in ("spike", "pit"):
        for x, y, size in np.concatenate([part[kind] for part in parts]).tolist():
            issues.append(Issue.plain(kind, shapely.Point(x, y), size))
    pieces = np.concatenate([unpacked(part, "unsure") for part in parts])
    wholes = (joined(pieces[members]) for members in touching(pieces))
    issues += [
        Issue.plain("unsure", own, own.area) for own in wholes if own.area >= _SMALLEST_UNSURE
    ]
    return sorted(issues, key=lambda own: ([*_NOTES].index(own.kind), -own.size, own.shape.bounds))
