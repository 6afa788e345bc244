"""A Relax library's `main`, on TVM's virtual machine."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from pointmill.runtime.device import Device
from pointmill.runtime.engines.object_pool import ObjectPool
from pointmill.runtime.engines.protocol import RefusalError, Setup
from pointmill.runtime.forms import Form
from pointmill.runtime.tensors import Tensor

# A library keeps its signature only in the messages of the checks that it makes.
_CHECK = r"fn=main, loc=(?:param\[(\d+)\], param=([^,]*)|return), annotation=(.*?)\) \""
_TENSOR = r'Tensor\((?:\((.*?)\), )?dtype="(\w+)"'


class Relax:
    """The engine for libraries that TVM Relax compiled."""

    def __init__(self, form: Form, setup: Setup) -> None:
        library = tvm.runtime.load_module(str(form.file.absolute()))

        def start() -> Any:
            return relax.VirtualMachine(library, tvm.cpu())["main"]

        self.device, self._mains = Device("cpu"), ObjectPool(start, start())
        checks = re.findall(_CHECK, library["stats"]())
        numbered = {int(n): _tensors(name, text) for n, name, text in checks if n}
        self.inputs = [tensor for n in sorted(numbered) for tensor in numbered[n]]
        if not self.inputs or sorted(numbered) != list(range(len(self.inputs))):
            raise RefusalError(
                "the parameters of its `main` are not all tensors of a stated dtype. "
                "Annotate them, and compile it again."
            )
        returned = [_tensors("", text) for number, _, text in checks if not number]
        self.outputs = returned[0] if returned else self._outputs_by_trial()

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        main = self._mains.take()
        outputs = list(_flatten(main(*map(tvm.runtime.tensor, arrays))))
        self._mains.give_back(main)
        return outputs

    def _outputs_by_trial(self) -> list[Tensor]:
        """Find the outputs by running the model.

        Results that the compiler could prove are not checked, so they have no message.
        """
        shapes = [tensor.shape or () for tensor in self.inputs]
        fixed = all(None not in shape for shape in shapes)
        zeros = [
            np.zeros([length or 1 for length in shape], tensor.dtype)
            for shape, tensor in zip(shapes, self.inputs, strict=True)
        ]
        return [
            Tensor("", output.shape if fixed else (None,) * output.ndim, output.dtype.name)
            for output in self.run(zeros)
        ]


def _tensors(name: str, annotation: str) -> list[Tensor]:
    tensors = []
    for match in re.finditer(_TENSOR, annotation):
        axes = re.sub(r"T\.int64\((\d+)\)", r"\1", match[1] or "").replace(" ", "").split(",")
        shape = tuple(int(axis) if axis.isdecimal() else None for axis in axes if axis)
        tensors.append(Tensor(name, None if match[1] is None else shape, match[2]))
    return tensors


def _flatten(result: Any) -> Iterator[np.ndarray]:
    if hasattr(result, "numpy"):
        yield result.numpy()
    else:
        for item in result:
            yield from _flatten(item)
