"""Building a registered network, and taking the outputs of one that may have several."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pointmill.errors import PointmillError
from pointmill.networks import NETWORK_REGISTRY


def build_registered(name: str, cfg: object, options: Mapping[str, Any]) -> nn.Module:
    kind = NETWORK_REGISTRY.get(name)
    try:
        inspect.signature(kind).bind(cfg, **options)
    except TypeError as error:
        raise PointmillError(
            f"{name} cannot be built as {name}(cfg, **options) ({error}). Check network.options "
            "against its `__init__`."
        ) from None
    module = kind(cfg, **options)
    if not isinstance(module, nn.Module) or not list(module.parameters()):
        raise PointmillError(f"{name} must be a torch.nn.Module that has weights.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise PointmillError(
            f"{name} has a lazy layer, and its weights must exist before training. Give each "
            "layer its sizes, which are in `cfg`."
        )
    return module


def output_names(module: nn.Module, first: str) -> tuple[str, ...]:
    """The task's own output, then the others that the module's `outputs` lists."""
    names = getattr(module, "outputs", ())
    return tuple(dict.fromkeys([first, *(names if isinstance(names, list | tuple) else ())]))


def run_plug_in(
    module: nn.Module, inputs: Mapping[str, Tensor], names: tuple[str, ...]
) -> tuple[Any, ...]:
    """Its outputs in the order of `names`. The task checks the first."""
    # Some of PyTorch's ways of indexing take only int64.
    given = module({n: x if x.is_floating_point() else x.long() for n, x in inputs.items()})
    named = given if isinstance(given, Mapping) else {names[0]: given}
    if named.keys() != {*names} or not all(isinstance(named[n], Tensor) for n in names[1:]):
        raise PointmillError(
            f"{type(module).__name__} must return a dict with a tensor for each of "
            f"{', '.join(names)}, and it gave {', '.join(map(str, named))}. List every output in "
            "its attribute `outputs`."
        )
    first, *others = (named[name] for name in names)
    if module.training and isinstance(first, Tensor):  # several processes need every gradient
        first = first + 0 * sum(weights.flatten()[:1].sum() for weights in module.parameters())
    return first, *others
