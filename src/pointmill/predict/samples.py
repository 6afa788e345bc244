"""Tasks whose inputs are small, and go through the network whole."""

import glob
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any, ClassVar

from pointmill.collection.report import ModelReport, Outcome
from pointmill.collection.targets import (
    OutputGuard,
    PathLike,
    names_folder,
    plan_targets,
    reserving,
)
from pointmill.errors import FormatError, InputError, OverwriteError, PointmillError, reading_path
from pointmill.outputs import Output
from pointmill.predict.predictor import Predictor, each_input, is_stream
from pointmill.predict.saving import PICTURE_FORMATS, InputOrigin, Saveable, require_suffix
from pointmill.progress import Meter, collecting_warnings, log, meter


class SampleResult(Saveable):
    """The result of one small input, which can be saved as JSON, CSV or a picture."""

    SUFFIX: ClassVar[str]  # of the form that it takes in a folder
    FORMS: ClassVar[tuple[str, ...]] = (".json", ".csv", *PICTURE_FORMATS)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Save the result, and return the file written.

        The suffix chooses JSON, CSV or a picture. In a folder it has the input's name.
        """
        target = Path(path, self._origin.stem + self.SUFFIX) if names_folder(path) else Path(path)
        require_suffix(target, self.FORMS)
        savers = {".json": self.save_to_json, ".csv": self.save_to_csv}
        return savers.get(target.suffix.lower(), self.save_to_img)(target, overwrite=overwrite)


@dataclass(frozen=True)
class Sample:
    """One input that has been checked, and waits to be run."""

    origin: InputOrigin
    content: Any  # from `_accept`


Fail = Callable[[Path, PointmillError], None]


class SamplePredictor(Predictor):
    """A predictor whose inputs each fit in memory, such as scans, images or tables."""

    NOUN: ClassVar[str]
    SUFFIXES: ClassVar[tuple[str, ...]]  # of the files that a folder or a glob stands for
    RESULT: ClassVar[type[SampleResult]]

    def _accept(self, given: Any, name: str) -> Any:
        """Check a path or an object at the call, and give what little must be kept of it."""
        raise NotImplementedError

    def _run(
        self, samples: Sequence[Sample], batch_size: int, fail: Fail | None = None, **settings: Any
    ) -> Iterator[SampleResult]:
        """Yield the result of each sample, in order.

        With `fail`, a file that cannot be used is reported to it and passed over.
        """
        raise NotImplementedError

    def results(self, inputs: Any, batch_size: int) -> Iterator[Any]:
        return self._results_of(inputs, self._accept, batch_size)

    def _results_of(
        self, inputs: Any, accept: Callable[[Any, str], Any], batch_size: int, **settings: Any
    ) -> Iterator[Any]:
        """The results of a list, which is checked now, or of a stream, a batch at a time."""
        if not is_stream(inputs):
            return self._run(self._samples(inputs, accept), batch_size, **settings)

        def streamed() -> Iterator[Any]:
            stream, claims, numbers = iter(inputs), OutputGuard(()), count(1)
            while batch := list(islice(stream, batch_size)):
                samples = self._samples(batch, accept, claims, numbers)
                yield from self._run(samples, batch_size, **settings)

        return streamed()

    def predict_files(
        self,
        inputs: Any,
        out: PathLike,
        *,
        scheduler: str | None = None,
        suffix: str | None = None,
        overwrite: bool = False,
    ) -> ModelReport:
        """Save each file's result in `out`, going on past bad files.

        `suffix` chooses the form of the results in a folder.
        """
        self._require_open()
        if scheduler:
            raise PointmillError(f"A scheduler is for segmentation, not {self.NOUN}. Leave it out.")
        ending = f".{suffix.lstrip('.')}" if suffix else self.RESULT.SUFFIX
        started = time.monotonic()
        with collecting_warnings() as warnings:
            paths = list(dict.fromkeys(self._expand(inputs)))
            targets = plan_targets(paths, out, lambda path: path.stem + ending)
            for target in islice(targets.values(), 1):
                require_suffix(target, self.RESULT.FORMS)
            with reserving(out, targets.values()), meter("Predicting", len(paths), "files") as bar:
                outcomes = self._save_all(targets, overwrite, bar)
        # Several files share a pass of the network, so a warning goes to the file that it names.
        named = {path: list[str]() for path in map(str, paths)}
        for warning in warnings:
            for end in re.finditer("[: ]", warning):
                named.get(warning[: end.start()], []).append(warning)
        files = [replace(outcomes[path], warnings=named[str(path)]) for path in paths]
        return ModelReport.of(self.model, time.monotonic() - started, files, warnings)

    def _save_all(
        self, targets: dict[Path, Path], overwrite: bool, bar: Meter
    ) -> dict[Path, Outcome]:
        outcomes = {}

        def fail(path: Path, error: PointmillError) -> None:
            outcomes[path] = outcome = Outcome.failure(path, error)
            log.error("%s", outcome.error)
            bar.advance(1)

        samples, claims, last = [], OutputGuard(targets), time.monotonic()
        for number, (path, target) in enumerate(targets.items(), 1):
            try:
                Output.claim(target, overwrite=overwrite)
                samples.append(
                    Sample(InputOrigin(path, number, claims), self._accept(path, str(path)))
                )
            except PointmillError as error:
                fail(path, error)
        for result in self._run(samples, self.batch_size, fail):
            assert result.path
            try:
                saved = result.save(targets[result.path], overwrite=overwrite)
            except (FormatError, OverwriteError) as error:
                fail(result.path, error)
                continue
            now = time.monotonic()
            outcomes[result.path], last = Outcome(result.path, saved, "done", now - last), now
            bar.advance(1)
        return outcomes

    def _samples(
        self,
        inputs: Any,
        accept: Callable[[Any, str], Any],
        claims: OutputGuard | None = None,
        numbers: Iterator[int] | None = None,
    ) -> list[Sample]:
        """Check inputs. The batches of one stream share their `claims` and `numbers`."""
        items, claims, numbers = (
            self._expand(inputs),
            claims or OutputGuard(()),
            numbers or count(1),
        )
        origins = [InputOrigin.of(item, next(numbers), claims) for item in items]
        return [Sample(o, accept(item, str(o))) for o, item in zip(origins, items, strict=True)]

    def _expand(self, inputs: Any) -> list[Any]:
        items: list[Any] = []
        for item in each_input(inputs):
            items += self._files(item) if isinstance(item, str | os.PathLike) else [item]
        return items

    def _files(self, given: PathLike) -> list[Path]:
        """The files that a path, a folder or a glob stands for.

        A missing file stays in the list, so that a batch can report it and go on.
        """
        with reading_path(path := Path(given)):
            if path.is_dir():
                candidates = [inner for inner in path.iterdir() if not inner.name.startswith(".")]
            elif glob.escape(str(path)) != str(path) and not path.exists():
                candidates = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            else:
                return [path]
        if files := sorted(
            p for p in candidates if p.suffix.lower() in self.SUFFIXES and p.is_file()
        ):
            return files
        raise InputError(
            f"{path}: no {self.NOUN} here ({' '.join(self.SUFFIXES)}). Check the path."
        )
