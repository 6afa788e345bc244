"""Tasks whose inputs are small, and go through the network whole, several to a batch."""

import glob
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pointmill.errors import InputError, ModelError, PointmillError, reading_path
from pointmill.predict.predictor import Predictor
from pointmill.predict.report import Outcome, Report
from pointmill.predict.saving import PICTURE_FORMATS, Origin, Saveable, require_suffix
from pointmill.predict.targets import Claims, PathLike, names_folder, plan_targets
from pointmill.progress import log, meter
from pointmill.runtime.tensors import Arrays, size_of
from pointmill.storage import require_folder

_RESULT_SUFFIXES = [".json", ".csv", *PICTURE_FORMATS]


class SampleResult(Saveable):
    SUFFIX: ClassVar[str]  # of the form that it takes in a folder

    def save(self, path: PathLike) -> Path:
        """The suffix chooses JSON, CSV or a picture. In a folder it has the input's name."""
        target = Path(path, self._origin.stem + self.SUFFIX) if names_folder(path) else Path(path)
        require_suffix(target, _RESULT_SUFFIXES)
        savers = {".json": self.save_to_json, ".csv": self.save_to_csv}
        return savers.get(target.suffix.lower(), self.save_to_img)(target)


@dataclass(frozen=True)
class Sample:
    origin: Origin
    content: Any  # from `_accept`


Finish = Callable[[Sample, np.ndarray], SampleResult]  # given its row of the first output


class SamplePredictor(Predictor):
    NOUN: ClassVar[str]
    SUFFIXES: ClassVar[tuple[str, ...]]  # of the files that a folder or a glob stands for
    RESULT: ClassVar[type[SampleResult]]

    def _accept(self, given: Any, name: str) -> Any:
        """Check a path or an object at the call, and give what little must be kept of it."""
        raise NotImplementedError

    def _arrays(self, sample: Sample) -> list[np.ndarray]:
        """One for each of the network's inputs, without the batch axis."""
        raise NotImplementedError

    def _finish(self, sample: Sample, output: np.ndarray) -> SampleResult:
        raise NotImplementedError

    def results(self, inputs: Any, batch_size: int) -> Iterator[Any]:
        return self._run(self._samples(inputs, self._accept), batch_size, self._finish)

    def predict_files(self, inputs: Any, out: PathLike, *, scheduler: str | None = None) -> Report:
        if scheduler:
            raise PointmillError(f"A scheduler takes point clouds, not {self.NOUN}. Leave it out.")
        started, outcomes = time.monotonic(), {}
        paths = list(dict.fromkeys(self._expand(inputs)))
        targets = plan_targets(paths, out, lambda path: path.stem + self.RESULT.SUFFIX)
        for target in islice(targets.values(), 1):
            require_suffix(target, _RESULT_SUFFIXES)
            require_folder(target.parent)

        def fail(path: Path, error: PointmillError) -> None:
            outcomes[path] = outcome = Outcome.failure(path, error)
            log.error("%s", outcome.error)
            bar.advance(1)

        with meter("Predicting", len(paths), "files") as bar:
            samples, claims, last = [], Claims(paths), time.monotonic()
            for number, path in enumerate(paths, 1):
                try:
                    samples.append(
                        Sample(Origin(path, number, claims), self._accept(path, str(path)))
                    )
                except PointmillError as error:
                    fail(path, error)
            for result in self._run(samples, self.batch_size, self._finish, fail):
                assert result.path
                saved, now = result.save(targets[result.path]), time.monotonic()
                outcomes[result.path], last = Outcome(result.path, saved, "done", now - last), now
                bar.advance(1)
        return Report.of(self.model, time.monotonic() - started, [outcomes[p] for p in paths])

    def _sample(self, path: Path) -> Arrays:
        return self._stack([self._fitted(self._samples(path, self._accept)[0])] * self.batch_size)

    def _samples(self, inputs: Any, accept: Callable[[Any, str], Any]) -> list[Sample]:
        items = self._expand(inputs)
        claims = Claims(item for item in items if isinstance(item, Path))
        origins = [
            Origin(item if isinstance(item, Path) else None, number, claims)
            for number, item in enumerate(items, 1)
        ]
        return [Sample(o, accept(item, str(o))) for o, item in zip(origins, items, strict=True)]

    def _expand(self, inputs: Any) -> list[Any]:
        single = isinstance(inputs, str | dict) or hasattr(inputs, "shape")
        items: list[Any] = []
        for item in inputs if isinstance(inputs, Iterable) and not single else [inputs]:
            items += self._files(item) if isinstance(item, str | os.PathLike) else [item]
        return items

    def _files(self, given: PathLike) -> list[Path]:
        """A missing file stays in the list, so that a batch can report it and go on."""
        with reading_path(path := Path(given)):
            if path.is_dir():
                found = [inner for inner in path.iterdir() if not inner.name.startswith(".")]
            elif glob.escape(str(path)) != str(path) and not path.exists():
                found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            else:
                return [path]
        if files := sorted(p for p in found if p.suffix.lower() in self.SUFFIXES and p.is_file()):
            return files
        raise InputError(
            f"{path}: no {self.NOUN} here ({' '.join(self.SUFFIXES)}). Check the path."
        )

    def _run(
        self,
        samples: Sequence[Sample],
        batch_size: int,
        finish: Finish,
        fail: Callable[[Path, PointmillError], None] | None = None,
    ) -> Iterator[SampleResult]:
        """With `fail`, a file that cannot be used is reported to it and passed over."""

        def prepared() -> Iterator[tuple[Sample, list[np.ndarray]]]:
            for sample in samples:
                try:
                    yield sample, self._fitted(sample)
                except PointmillError as error:
                    if fail is None or sample.origin.path is None:
                        raise
                    fail(sample.origin.path, error)

        unheard, size = len(samples), self._fixed_batch or batch_size
        for _, alike in groupby(prepared(), lambda pair: [array.shape for array in pair[1]]):
            for batch in iter(partial(_take, alike, size), []):
                inputs = self._stack([arrays for _, arrays in batch])
                self.model.expect(unheard * size_of(inputs) / len(batch), inputs)
                unheard, output = 0, self.model.run(inputs)[self.model.outputs[0].name]
                if output.ndim < 2 or len(output) < len(batch):
                    raise ModelError(f"{self.model_path}: its output has no row for each input.")
                yield from map(finish, [sample for sample, _ in batch], output)

    @property
    def _fixed_batch(self) -> int | None:
        shape = self.model.inputs[0].shape
        return shape[0] if shape else None

    def _fitted(self, sample: Sample) -> list[np.ndarray]:
        """Checked alone, so that a misfit is named and does not take its batch with it."""
        arrays = self._arrays(sample)
        try:
            self.model.session.checked(self._stack([arrays]))
        except InputError as error:
            raise InputError(f"{sample.origin}: once prepared, it does not fit. {error}") from None
        return arrays

    def _stack(self, samples: list[list[np.ndarray]]) -> Arrays:
        """A network of a fixed batch size gets copies of the last sample to fill it."""
        size = self._fixed_batch or len(samples)
        columns = zip(*(samples + samples[-1:] * size)[:size], strict=True)
        return {
            tensor.name: np.stack(column).astype(tensor.dtype, copy=False)
            for tensor, column in zip(self.model.inputs, columns, strict=True)
        }

    def _require_inputs(self, count: int) -> None:
        if len(inputs := self.model.inputs) != count:
            raise ModelError(
                f"{self._package.owner}: it prepares {count} arrays, and the network takes "
                f"{len(inputs)} ({'; '.join(map(str, inputs))}). Use the model's own settings."
            )


def _take(items: Iterator[Any], count: int) -> list[Any]:
    return list(islice(items, count))
