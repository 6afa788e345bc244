"""From a predictor's arguments and PaddleX's `Hpi` settings to an engine, a form and a device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pointmill.config.tree import Tree, leaves, merge
from pointmill.errors import ConfigError, ModelError
from pointmill.predict.package import Package
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.engines.table import AUTO, engine_name
from pointmill.runtime.forms import PADDLE_FORMATS, Format
from pointmill.runtime.runner import Runner
from pointmill.threads import thread_count

_SELECTED, _CONFIGS = "selected_backends", "backend_configs"
_THREADS, _NEW_IR = "cpu_num_threads", "enable_new_ir"


@dataclass(frozen=True)
class Deployment:
    artifact: Artifact  # with only the forms that may be used
    engine: str
    device: Device
    threads: int | None
    trust: bool
    options: dict[str, dict[str, Any]]  # by engine
    selected_in: str | None = None  # the file that chose the engine, if one did

    @classmethod
    def of(
        cls,
        package: Package,
        device: str | None = None,
        use_onnx_model: bool | None = None,
        hpi_params: Any = None,
        engine: str | None = None,
        threads: int | None = None,
        trust: bool = False,
    ) -> "Deployment":
        """Our own keywords come before `hpi_params`, and those before the model's file."""
        own = _users_settings(hpi_params)
        hpi = Tree.of(merge(_files_settings(package), own))
        place = first_device(device)
        if place.kind == "auto" and own.at(_SELECTED, {}).keys() == {"gpu"}:
            place = Device("cuda")
        key = f"{_SELECTED}.{'cpu' if place.kind in ('auto', 'cpu') else 'gpu'}"
        selected, selected_in = hpi.at(key), None
        if selected and not engine and place.kind == "auto":
            place = Device("cpu")

        if own.at(key):
            if engine_name(engine) not in (AUTO, engine_name(selected)):
                raise ConfigError(
                    f"engine is {engine}, and hpi_params selects {selected}. Give one."
                )
            engine = selected
        elif selected and not engine:
            engine, selected_in = selected, package.owner
        options = _engine_options(hpi.at(_CONFIGS), threads)
        artifact = _with_forms(package.artifact, use_onnx_model)
        return cls(artifact, engine_name(engine), place, threads, trust, options, selected_in)

    @property
    def total_threads(self) -> int | None:
        """For a task that shares the threads out itself."""
        possible = [own for name, own in self.options.items() if self.engine in (name, AUTO)]
        return min((own["threads"] for own in possible if "threads" in own), default=self.threads)

    def open(self) -> Runner:
        setup = Setup(
            self.device, thread_count(self.threads), trust=self.trust, options=self.options
        )
        try:
            return Runner(self.artifact, self.engine, setup)
        except ModelError as error:
            if self.selected_in is None:
                raise
            remedy = f'{self.selected_in} selects {self.engine}; engine="auto" overrules that.'
            raise ModelError(f"{error} {remedy}") from error.__cause__


def first_device(text: str | None) -> Device:
    first, *others = str(text or AUTO).split(",")
    device = Device.parse(first)
    if others:
        log.warning("A predictor runs on one device, so of %s only %s is used.", text, device)
    return device


def _files_settings(package: Package) -> Tree:
    """PaddleX has also written `backend_config`, without the s."""
    hpi = package.config.at("Hpi")
    hpi = Tree.of(hpi if isinstance(hpi, Mapping) else {})
    return Tree(hpi | {_CONFIGS: hpi.at(_CONFIGS) or hpi.at("backend_config")})


def _users_settings(hpi_params: Any) -> Tree:
    given = Tree.of(hpi_params or {})
    own = Tree.of(given.pop("config", None) or {})
    own = Tree.of(own.get("Hpi", own))
    for section in (_SELECTED, _CONFIGS):
        if not isinstance(own.at(section, {}), Mapping):
            raise ConfigError(f"hpi_params: config.{section} must be a mapping.")
    unused = [*given]
    for key, _ in leaves(own):
        match key.split("."):
            case ["selected_backends", "cpu" | "gpu"]:
                engine_name(own.at(key))  # refuses an unknown one, for either device
            case ["backend_configs", backend, setting]:
                usable = (_THREADS, _NEW_IR) if engine_name(backend) == "paddle" else (_THREADS,)
                if setting not in usable:
                    unused.append(f"config.{key}")
            case _:
                unused.append(f"config.{key}")
    if unused:
        log.warning("These hpi_params have no effect: %s.", ", ".join(map(str, unused)))
    return own


def _engine_options(configs: Any, threads: int | None) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {}
    for key, value in leaves(configs if isinstance(configs, Mapping) else {}):
        backend, _, setting = key.partition(".")
        if setting == _THREADS and threads is None:
            options.setdefault(engine_name(backend), {})["threads"] = thread_count(value)
        elif setting == _NEW_IR:
            options.setdefault(engine_name(backend), {})[_NEW_IR] = bool(value)
    return options


def _with_forms(artifact: Artifact, use_onnx_model: bool | None) -> Artifact:
    if use_onnx_model is None:
        return artifact
    wanted = (Format.ONNX,) if use_onnx_model else PADDLE_FORMATS
    if forms := tuple(form for form in artifact.forms if form.format in wanted):
        return replace(artifact, forms=forms)
    lacking = "inference.onnx" if use_onnx_model else "inference.pdmodel or inference.json"
    raise ModelError(
        f"{artifact.path}: use_onnx_model={use_onnx_model} needs {lacking}, which is not there. "
        "Leave that argument out."
    )
