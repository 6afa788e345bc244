"""One module per engine. An engine's library is imported only when the engine is opened."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from pointmill.runtime.bundle import Arrays
from pointmill.runtime.device import Device
from pointmill.runtime.engines.onnxruntime import OnnxRuntime


class Engine(Protocol):
    @property
    def device(self) -> Device:
        """Where it really runs."""

    def run(self, inputs: Arrays) -> Arrays:
        """Safe to call from several threads at once."""


ENGINES: dict[str, Callable[[Path, Device, int], Engine]] = {"onnxruntime": OnnxRuntime}
DEFAULT_ENGINE = "onnxruntime"
