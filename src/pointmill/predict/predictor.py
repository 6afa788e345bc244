"""The public way to run a model on files: one class, which gives the predictor of its task."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pointmill.collection.report import Report
from pointmill.collection.targets import PathLike
from pointmill.config.tree import Tree
from pointmill.errors import ConfigError, ModelError, PointmillError
from pointmill.predict import PREDICTOR_REGISTRY
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.engines.table import AUTO, engine_name
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays
from pointmill.threads import thread_count

_PADDLEX = "pointmill.compat.paddlex.config"  # imported by name, so that a bundle never loads it
CONFIG_FILE = "inference.yml"


@dataclass(frozen=True)
class Backend:
    """A model with the engine and the setup that are to run it."""

    artifact: Artifact
    engine: str
    setup: Setup
    threads: int | None  # in all, for a task that shares them out itself
    config: Tree = field(default_factory=Tree)  # for a task whose settings are in no bundle
    source: str = "config"  # its file, for messages
    name: str | None = None  # of the model, if the config has one

    def open(self) -> Runner:
        return Runner(self.artifact, self.engine, self.setup)


class Predictor:
    """Runs a bundle, the one in a run folder, the built-in `aerial`, or a PaddleX folder.

    The first six arguments are PaddleX's. `threads` defaults to the cores that the process may use,
    and `trust` lets code in the model run. Any other keywords are the task's own.

    The predictor of a task defines `results` and, if it has settings, `load`.
    """

    _HELD: ClassVar[tuple[str, ...]] = ("model",)  # the attributes that `close` lets go of
    _closed = False

    model: Runner
    _artifact: Artifact
    _task: str | None

    def __new__(cls, model_dir: PathLike, config: Any = None, *rest: Any, **named: Any) -> Any:
        artifact = Artifact.open(Path(model_dir))
        if artifact.bundle:
            task = artifact.bundle.manifest.task
        else:
            task = import_module(_PADDLEX).find_task(artifact, config, required=cls is Predictor)
        kind: Any = _predictor_for(task, artifact) if cls is Predictor else cls
        if not (isinstance(kind, type) and issubclass(kind, Predictor)):
            return kind(model_dir, config, *rest, **named)
        predictor = super().__new__(kind)
        predictor._artifact, predictor._task = artifact, task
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
        self.batch_size = whole_number(batch_size, "batch_size")
        setup = Setup(first_device(device), thread_count(threads), trust=trust)
        backend = Backend(self._artifact, engine_name(engine), setup, threads)
        has_config = config is not None or (self.model_dir / CONFIG_FILE).is_file()
        if has_config or hpi_params or use_onnx_model is not None:
            configure = import_module(_PADDLEX).configure
            backend = configure(backend, engine, config, use_onnx_model, hpi_params)
        self._backend, self._artifact, self.config = backend, backend.artifact, backend.config
        self._engine, self._setup, self._threads = backend.engine, backend.setup, backend.threads
        self._check_keywords(settings, self.load)
        self.load(**settings)

    def load(self) -> None:
        """Open `model`. A task's predictor overrides it to take the task's keywords."""
        self.model = self._backend.open()

    def results(self, inputs: Any, batch_size: int) -> Iterator[Any]:
        """Give a result for each input, as each task defines it.

        It may take the task's keywords for one call too, and checks them before it returns.
        """
        raise NotImplementedError

    def __call__(
        self, input: Any, batch_size: int | None = None, device: str | None = None, **settings: Any
    ) -> Iterator[Any]:
        """One result for each input, in order. The arguments apply to this call alone."""
        self._require_open()
        self._require_device(device)
        self._check_keywords(settings, self.results)
        size = self.batch_size if batch_size is None else whole_number(batch_size, "batch_size")
        return self.results(input, size, **settings)

    def warmup(self) -> None:
        """Compile the kernels and settle on an engine now, so that no input waits for that."""
        self._require_open()
        self.model.warm_up()

    def close(self) -> None:
        """Free the engine and the threads. Results that were already given stay usable."""
        for name in self._HELD:
            vars(self).pop(name, None)
        self._closed = True

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in self._HELD:
                self._require_open()
            return object.__getattribute__(self, name)

    def predict(self, input: Any, *rest: Any, **named: Any) -> Iterator[Any]:
        """PaddleX's other name for a call."""
        return self(input, *rest, **named)

    def apply(self, input: Any, **settings: Any) -> Iterator[Any]:
        """A call with the predictor's own batch size, as in PaddleX."""
        return self(input, **settings)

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
        raise PointmillError(f"The task {self._task} can be run from Python only.")

    def set_predictor(self, batch_size: int | None = None, device: str | None = None) -> None:
        self._require_device(device)
        if batch_size is not None:
            self.batch_size = whole_number(batch_size, "batch_size")

    @property
    def model_dir(self) -> Path:
        return self._artifact.folder

    @property
    def model_name(self) -> str:
        """The name in the model's config or, for a bundle, that of its network."""
        bundle = self._artifact.bundle
        network = Tree.of(bundle.manifest.spec).at("network.name") if bundle else None
        return str(self._backend.name or network or self.model_dir.name)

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
        """The file of weights, or None for a form, such as ONNX, that has them inside."""
        return self.model.session.form.params

    def _trial_inputs(self, path: Path) -> list[Arrays]:
        """What the network is fed for an input, to time engines on."""
        raise PointmillError(f"{path}: give the network's own inputs, as a .npz file.")

    def _require_open(self) -> None:
        if self._closed:
            raise PointmillError(
                "This predictor is closed. Take its results first, or make another."
            )

    def _require_device(self, device: str | None) -> None:
        asked = first_device(device)
        if asked.kind != "auto" and str(asked) != self.device:
            raise ConfigError(f"This predictor runs on {self.device}. Make another for {asked}.")

    def _check_keywords(self, settings: Mapping[str, Any], method: Callable[..., Any]) -> None:
        parameters = inspect.signature(method).parameters.values()
        taken = [p.name for p in parameters if p.default is not p.empty]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not takes_any and (odd := settings.keys() - taken):
            raise ConfigError(
                f"{min(odd)} does not apply here to a model for {self._task}, "
                f"which takes: {', '.join(taken) or 'nothing more'}."
            )


def _predictor_for(task: str, artifact: Artifact) -> Callable[..., Any]:
    if task in PREDICTOR_REGISTRY:
        return PREDICTOR_REGISTRY.get(task)
    raise ModelError(
        f"{artifact.path}: its task, {task!r}, is not one of "
        f"{', '.join(PREDICTOR_REGISTRY.names())}. "
        "Upgrade pointmill, or install the package that adds it."
    )


def each_input(inputs: Any) -> Iterable[Any]:
    """The inputs one by one. A text, a mapping, an array or a table is a single one."""
    is_single = isinstance(inputs, str | dict) or hasattr(inputs, "shape")
    return inputs if isinstance(inputs, Iterable) and not is_single else [inputs]


def is_stream(inputs: object) -> bool:
    """Whether inputs may be still to come, and so must be taken one at a time."""
    return isinstance(inputs, Iterable) and not isinstance(inputs, Sized)


def first_device(text: str | None) -> Device:
    """The first device of a list such as `gpu:0,1`, with a warning if it has more."""
    first, *others = str(text or AUTO).split(",")
    device = Device.parse(first)
    if others:
        log.warning("A predictor runs on one device, so of %s only %s is used.", text, device)
    return device


def whole_number(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConfigError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(value)
