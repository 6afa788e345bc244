"""What the predictors of both tasks do with ROS bags among their inputs."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pointmill.collection.report import ModelReport, Outcome
from pointmill.collection.targets import (
    OutputGuard,
    PathLike,
    names_folder,
    plan_targets,
    reserving,
)
from pointmill.errors import ConfigError, PointmillError
from pointmill.formats.drives.bag import bag_stem, is_bag, open_bag
from pointmill.formats.drives.scan import TimedScan
from pointmill.formats.finding import bags_among
from pointmill.formats.source import ReadOptions
from pointmill.outputs import Output
from pointmill.predict.predictor import each_input, is_stream
from pointmill.predict.saving import InputOrigin, require_suffix
from pointmill.progress import collecting_warnings, log
from pointmill.storage import remove_drafts

if TYPE_CHECKING:
    from pointmill.formats.drives.ros.recording import BagDrive

R = TypeVar("R", bound=ModelReport)

_NO_BAG = "No input is a ROS bag, so there are no topics. Leave out --topic."


@dataclass(frozen=True)
class _Bag:
    path: Path


@dataclass(frozen=True)
class BagInputs:
    """The inputs of a call, with the options for reading those that are bags."""

    given: Any
    hints: ReadOptions
    topic: str | None

    def results(
        self,
        of_others: Callable[[Any], Iterator[Any]],
        of_bag: Callable[["BagDrive"], Iterator[Any]],
    ) -> Iterator[Any]:
        """The results in order. Bags in a list are opened now, and read as results are taken."""

        def parts(items: Iterable[Any], gather: Callable[[Any], Any]) -> Iterator[Iterator[Any]]:
            for are_bags, group in groupby(items, lambda item: isinstance(item, _Bag)):
                if are_bags:
                    yield from (of_bag(open_bag(bag.path, self.hints, self.topic)) for bag in group)
                else:
                    yield of_others(gather(group))

        if is_stream(self.given):
            return (result for part in parts(self._items(), iter) for result in part)
        if not self._bags(items := list(self._items())):
            return of_others(items)
        return (result for part in list(parts(items, list)) for result in part)

    def split(self) -> tuple[list[Path], list[Any]]:
        """The bags, each once, and the other inputs."""
        items = list(self._items())
        bags = {os.path.realpath(path): path for path in self._bags(items)}
        return [*bags.values()], [item for item in items if not isinstance(item, _Bag)]

    def _bags(self, items: list[Any]) -> list[Path]:
        bags = [item.path for item in items if isinstance(item, _Bag)]
        if self.topic is not None and not bags:
            raise ConfigError(_NO_BAG)
        return bags

    def _items(self) -> Iterator[Any]:
        for item in each_input(self.given):
            is_path = isinstance(item, str | os.PathLike)
            bags, has_clouds = bags_among(Path(item)) if is_path else ([], True)
            yield from [item] * has_clouds + list(map(_Bag, bags))


def scan_origin(drive: "BagDrive", scan: TimedScan, claims: OutputGuard) -> InputOrigin:
    """The origin of a result for one scan. `claims` then protects the bag's files."""
    for file in drive.recording.files:
        claims.protect(file)
    return InputOrigin(drive.path, 0, claims, scan, drive.scan_stem(scan.stamp or 0))


@dataclass(frozen=True)
class BagJob:
    """One open bag, and where its results go."""

    drive: "BagDrive"
    out: PathLike
    overwrite: bool
    claims: OutputGuard

    def output(self, suffix: str) -> Output:
        """Claim the one file for the whole bag."""
        path = Path(self.out)
        return self._claim(
            [path / f"{self.drive.stem}{suffix}" if names_folder(self.out) else path]
        )[0]

    def scan_outputs(self, suffix: str) -> list[Output]:
        """Claim a file for each scan."""
        stems = map(self.drive.scan_stem, self.drive.times.values.tolist())
        return self._claim([Path(self.out, stem + suffix) for stem in stems])

    def _claim(self, targets: list[Path]) -> list[Output]:
        for target in targets:
            self.claims.claim(self.drive.path, target)
        remove_drafts(*targets)
        files = self.drive.recording.files
        return [Output.claim(target, overwrite=self.overwrite, source=files) for target in targets]


def save_bags(
    inputs: BagInputs,
    out: PathLike,
    overwrite: bool,
    suffixes: Sequence[str],
    of_others: Callable[[list[Any]], R],
    of_bag: Callable[[BagJob], Outcome],
    report: Callable[[float, list[Outcome], list[str]], R],
    unsuited: Mapping[str, object],
) -> R:
    """Save the results of all inputs, going on past bad ones.

    A file with one of the `suffixes` can hold a whole bag. `unsuited` are options for files alone.
    """
    bags, others = inputs.split()
    if not bags:
        return of_others(others)
    if given := [name for name, value in unsuited.items() if value is not None]:
        raise ConfigError(f"{bags[0]}: --{given[0]} does not apply to a ROS bag. Leave it out.")
    if others and not names_folder(out):
        raise PointmillError(f"{out}: one file cannot take a bag and other inputs. Name a folder.")
    if not names_folder(out):
        require_suffix(Path(out), suffixes)
    plan_targets(bags, out, lambda path: bag_stem(path) + suffixes[0])  # two may have one name
    claims = OutputGuard([*bags, *(file for bag in bags for file in bag.glob("*") if is_bag(file))])
    started, outcomes = time.monotonic(), []
    with collecting_warnings() as warnings:
        earlier = of_others(others) if others else None
        with reserving(out, ()):
            for path in bags:
                begun = time.monotonic()
                with collecting_warnings() as own:
                    try:
                        drive = open_bag(path, inputs.hints, inputs.topic)
                        for file in drive.recording.files:
                            claims.protect(file)
                        outcome = of_bag(BagJob(drive, out, overwrite, claims))
                        outcome = replace(outcome, scans=drive.count)
                    except PointmillError as error:
                        outcome = Outcome.failure(path, error)
                        log.error("%s", outcome.error)
                seconds = time.monotonic() - begun
                outcomes.append(replace(outcome, seconds=seconds, warnings=[*dict.fromkeys(own)]))
    files = [*(earlier.files if earlier else ()), *outcomes]
    return report(time.monotonic() - started, files, warnings)
