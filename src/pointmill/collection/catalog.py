"""The files of one command, and what became of each."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pointmill.collection.cache import Cache
from pointmill.collection.report import Outcome
from pointmill.collection.targets import PathLike
from pointmill.errors import PointmillError
from pointmill.formats.finding import find_clouds
from pointmill.formats.inputs import Input, find_inputs
from pointmill.formats.source import ReadOptions, Source, log_assumptions
from pointmill.progress import collecting_warnings, log, meter
from pointmill.threads import map_ahead

if TYPE_CHECKING:
    from pointmill.formats.reprojection import Reprojection

_OPENED_AT_ONCE = 24  # addresses


class Catalog:
    """Files, folders, globs and addresses as a list of files, each of which may fail alone.

    `home` is a folder for what is fetched or prepared. With none, only local files are taken.
    """

    fatal: tuple[type[Exception], ...] = ()  # the errors that end the command, and not one file

    def __init__(
        self,
        inputs: PathLike | Iterable[PathLike],
        hints: ReadOptions,
        results: bool = False,
        home: Path | None = None,
        side_files: Sequence[Path] = (),
    ) -> None:
        self.hints, self._started, self._home = hints, time.monotonic(), home or Path()
        given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        found = (
            find_inputs(given, results) if home else map(Input, find_clouds(given, results=results))
        )
        self.inputs = {own.path: own for own in found}
        self.side_files = side_files  # such as the area's, which no output may replace
        self.paths = list(self.inputs)  # without those that are passed over
        self.earlier: list[Path] = []  # those among them that only an earlier run was given
        self.files: dict[Path, Source] = {}  # those that are open and can be read
        self.context: set[Path] = set()  # those that lie beside the area
        self.reprojections: dict[Path, Reprojection] = {}  # that are still to be done
        self.kept_inputs: set[str] = set()  # the keys of the prepared files
        self.outcomes: dict[Path, Outcome] = {}
        self._warnings: dict[Path, list[str]] = defaultdict(list)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def passed_over(self) -> set[Path]:
        return self.inputs.keys() - self.paths

    @cached_property
    def prepared(self) -> Cache:
        return Cache(self._home / "prepared", self.inputs)

    def open(self, check: Callable[[Source], object], paths: Iterable[Path] | None = None) -> None:
        """Open these files or all, unless they are open, and fail those that `check` refuses."""
        paths = [p for p in (self.paths if paths is None else paths) if not self.has_failed(p)]
        remote = [p for p in paths if p not in self.files and self.inputs[p].is_remote]
        new, is_remote = [], {*remote}
        with (
            meter("Opening", len(paths)) as bar,
            ThreadPoolExecutor(_OPENED_AT_ONCE, "pointmill-open") as pool,
            closing(map_ahead(pool, self._opened, remote, 2 * _OPENED_AT_ONCE)) as fetched,
        ):
            for path in paths:
                was_open = self.files.pop(path, None)
                with self.isolating(path):
                    file = was_open or (next(fetched) if path in is_remote else self._opened(path))
                    if isinstance(file, PointmillError):
                        raise file
                    check(file)
                    new += [] if was_open else file.assumptions()
                    self._warnings[path] += [f"{n}: {text}" for n, text in file.assumptions()]
                    self.files[path] = file
                bar.advance(1)
        log_assumptions(new)

    def add_earlier(self, file: Source) -> None:
        self.inputs[file.path] = Input(file.path)
        self.paths.append(file.path)
        self.earlier.append(file.path)
        self.files[file.path] = file

    def pass_over(self, paths: Collection[Path]) -> None:
        """Leave out files that have nothing to do with the results."""
        gone = {*paths}
        self.paths = [path for path in self.paths if path not in gone]
        self.files = {path: file for path, file in self.files.items() if path not in gone}

    def tidy(self) -> None:
        """Delete what was fetched, and the prepared files of earlier runs, unless a file failed."""
        if self._home != Path() and not any(map(self.has_failed, self.outcomes)):
            shutil.rmtree(self._home / "fetched", ignore_errors=True)
            self.prepared.keep_only(self.kept_inputs)
            with suppress(OSError):
                self._home.rmdir()

    def _opened(self, path: Path) -> Source | PointmillError:
        try:
            return self.inputs[path].open(self.hints, self._home / "fetched")
        except PointmillError as error:
            return error

    @contextmanager
    def isolating(self, path: Path) -> Iterator[None]:
        """Collect one file's warnings, and let bad input fail this file alone."""
        try:
            with collecting_warnings(this_thread_only=True) as warnings:
                yield
            self._warnings[path] += warnings
        except PointmillError as error:
            self.fail(path, error)

    def fail(self, path: Path, error: object) -> None:
        if isinstance(error, self.fatal):
            raise error
        self.finish(Outcome.failure(path, error))

    def has_failed(self, path: Path) -> bool:
        return path in self.outcomes and self.outcomes[path].status == "failed"

    def drop(self, path: Path, error: object) -> None:
        """Fail a file, and use it for nothing more."""
        self.files.pop(path, None)
        self.fail(path, error)

    def finish(self, outcome: Outcome) -> Outcome:
        """Record what became of a file, with its warnings. A failure stays one."""
        if not self.has_failed(path := outcome.input):
            warnings = dict.fromkeys([*self._warnings[path], *outcome.warnings])
            self.outcomes[path] = replace(outcome, warnings=list(warnings))
            if outcome.error:
                log.error("%s", outcome.error)
        return self.outcomes[path]
