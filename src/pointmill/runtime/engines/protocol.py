"""What an engine is given, and what it must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pointmill.runtime.device import Device
from pointmill.runtime.tensors import Tensor


@dataclass(frozen=True)
class Setup:
    """The device, threads and options that an engine is opened with."""

    device: Device
    threads: int  # for one call
    callers: int = 1  # the calls that are expected at once
    trust: bool = False
    margin: bool = False  # whether trees give their raw sums
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by engine


class Engine(Protocol):
    """A model that is loaded in an inference library.

    It is made from a `Form` and a `Setup`. It may raise anything; a `Session` explains it.
    """

    inputs: list[Tensor]
    outputs: list[Tensor]  # with an empty name where the format has none
    device: Device  # where it really runs

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        """Run checked inputs, and give outputs that no later call changes.

        Threads call it at once.
        """


class RefusalError(Exception):
    """An engine's own reason, with its remedy, for not running a model."""


def require_trust(setup: Setup, cause: str) -> None:
    if not setup.trust:
        raise RefusalError(f"{cause}. If you trust its source, pass trust=True or --trust.")


def cuda_or_cpu(asked: Device, gpus: int, engine: str, gpu_package: str) -> Device:
    """Where an engine that sees so many GPUs is to run."""
    if asked.kind == "cuda" and asked.index >= gpus:
        raise RefusalError(
            f"device {asked} is not there: {engine} sees {gpus} GPUs. "
            f"Install {gpu_package}, or use --device cpu."
        )
    return Device("cuda", asked.index) if gpus and asked.kind != "cpu" else Device("cpu")
