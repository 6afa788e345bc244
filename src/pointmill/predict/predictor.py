"""The public way to run a model on files: one class, which gives the predictor of its task."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from pointmill.errors import ConfigError, PointmillError
from pointmill.predict.batch_report import Report
from pointmill.predict.deployment import Deployment, first_device
from pointmill.predict.package import Package
from pointmill.predict.registry import PREDICTOR_REGISTRY
from pointmill.predict.targets import PathLike
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays


class Predictor:
    """Runs a bundle, the one in a run folder, the built-in `aerial`, or a PaddleX folder.

    The first six arguments are PaddleX's. `threads` defaults to the cores that the process may use,
    and `trust` lets code in the model run. Any other keywords are the task's own.

    The predictor of a task defines `results` and, if it has settings, `load`.
    """

    model: Runner

    def __new__(cls, model_dir: PathLike, config: Any = None, *rest: Any, **named: Any) -> Any:
        package = Package.open(model_dir, config)
        kind: Any = PREDICTOR_REGISTRY.get(package.require_task()) if cls is Predictor else cls
        if not (isinstance(kind, type) and issubclass(kind, Predictor)):
            return kind(model_dir, config, *rest, **named)
        predictor = super().__new__(kind)
        predictor._package = package
        return predictor

    def __init__(
        self,
        model_dir: PathLike,
        config: Any = None,
        device: str | None = None,
        batch_size: int = 1,
        use_onnx_model: bool | None = None,
        hpi_params: Mapping[str, Any] | None = None,
        *,
        engine: str | None = None,
        threads: int | None = None,
        trust: bool = False,
        **settings: Any,
    ) -> None:
        self._package: Package
        self.config, self.batch_size = self._package.config, whole_number(batch_size, "batch_size")
        self._deployment = Deployment.of(
            self._package, device, use_onnx_model, hpi_params, engine, threads, trust
        )
        self._require_taken(settings, self.load)
        self.load(**settings)

    def load(self) -> None:
        """Takes the task's keywords, and opens `model`."""
        self.model = self._deployment.open()

    def results(self, inputs: Any, batch_size: int) -> Iterator[Any]:
        """Takes the task's keywords for one call too. It checks them before it returns."""
        raise NotImplementedError

    def __call__(
        self, input: Any, batch_size: int | None = None, device: str | None = None, **settings: Any
    ) -> Iterator[Any]:
        """One result for each input, in order. The arguments apply to this call alone."""
        self._require_device(device)
        self._require_taken(settings, self.results)
        size = self.batch_size if batch_size is None else whole_number(batch_size, "batch_size")
        return self.results(input, size, **settings)

    def predict(self, input: Any, *rest: Any, **named: Any) -> Iterator[Any]:
        """PaddleX's other name for a call."""
        return self(input, *rest, **named)

    def predict_files(
        self,
        inputs: Any,
        out: PathLike,
        *,
        scheduler: str | None = None,
        suffix: str | None = None,
        overwrite: bool = False,
    ) -> Report:
        """Save each file's result in `out`, going on past bad files, as the command does."""
        raise PointmillError(f"The task {self._package.task} can be run from Python only.")

    def set_predictor(self, batch_size: int | None = None, device: str | None = None) -> None:
        self._require_device(device)
        if batch_size is not None:
            self.batch_size = whole_number(batch_size, "batch_size")

    @property
    def engine(self) -> str:
        return self.model.engine

    @property
    def device(self) -> str:
        return self.model.device

    @property
    def model_path(self) -> Path:
        return self.model.session.form.file

    @property
    def params_path(self) -> Path | None:
        """None for a form, such as ONNX, that has its weights inside."""
        return self.model.session.form.params

    def _sample(self, path: Path) -> Arrays:
        """What the network is fed for an input, to time engines on."""
        raise PointmillError(f"{path}: give the network's own inputs, as a .npz file.")

    def _require_device(self, device: str | None) -> None:
        asked = first_device(device)
        if asked.kind != "auto" and str(asked) != self.device:
            raise ConfigError(f"This predictor runs on {self.device}. Make another for {asked}.")

    def _require_taken(self, settings: Mapping[str, Any], method: Callable[..., Any]) -> None:
        parameters = inspect.signature(method).parameters.values()
        taken = [p.name for p in parameters if p.default is not p.empty]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not takes_any and (odd := settings.keys() - taken):
            raise ConfigError(
                f"{min(odd)} does not apply here to a model for {self._package.task}, "
                f"which takes: {', '.join(taken) or 'nothing more'}."
            )


def whole_number(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConfigError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(value)
