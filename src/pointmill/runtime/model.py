"""A bundle's graph on an engine that has shown that it computes it correctly."""

import numpy as np

from pointmill.errors import ModelError
from pointmill.runtime.bundle import Arrays, Bundle
from pointmill.runtime.device import Device
from pointmill.runtime.engines import DEFAULT_ENGINE, ENGINES


class Model:
    """Safe to share between threads. Each call to `run` uses up to `threads` of its own."""

    def __init__(
        self, bundle: Bundle, engine: str = "auto", device: str | None = None, threads: int = 1
    ) -> None:
        self.engine = DEFAULT_ENGINE if engine.lower() == "auto" else engine.lower()
        if self.engine not in ENGINES:
            raise ModelError(f"Unknown engine {engine!r}. Use one of: auto, {', '.join(ENGINES)}.")
        self._bundle = bundle
        self._engine = ENGINES[self.engine](bundle.graph, Device.parse(device), threads)
        self.device = str(self._engine.device)
        self.check(*bundle.probe())

    def run(self, inputs: Arrays) -> Arrays:
        return self._engine.run(inputs)

    def check(self, inputs: Arrays, expected: Arrays) -> None:
        """Raise unless the outputs match, to the bundle's tolerance times their magnitude."""
        outputs = self.run(inputs)
        for name, wanted in expected.items():
            error = np.abs(outputs[name] - wanted).max() / max(np.abs(wanted).max(), 1)
            if not error <= self._bundle.manifest.probe_tolerance:
                raise ModelError(
                    f"{self._bundle.graph}: {self.engine} on {self.device} does not give the "
                    f"trained network's output ({name} is off by {error:.2g}). "
                    "Try another device, or another version of the engine."
                )
