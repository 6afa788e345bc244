"""Ranges for int8 from real batches, and the layers that are better left in float."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pointmill.config.quantization import Int8, Quantization, Rounding
from pointmill.errors import PointmillError
from pointmill.networks.int8 import enable, int8_layers, make_quantizable
from pointmill.networks.network import Net
from pointmill.progress import log, meter

Inputs = Mapping[str, Tensor]

_TRIAL_BATCHES = 2


@torch.no_grad()
def quantized(original: Net, batches: Sequence[Inputs], settings: Quantization) -> Net:
    """A range is the mean of those of the batches, so that no one outlier sets it."""
    rounding, network = (
        settings.model_dump(include={*Rounding.model_fields}),
        copy.deepcopy(original).cpu(),
    )
    make_quantizable(network, Int8(layers=(), **rounding))
    network.to(next(original.parameters()).device)
    layers, trials = int8_layers(network), []
    names = [name for name, layer in layers.items() if layer.kind in settings.layers]
    if not names:
        raise PointmillError(f"The network has no layer of the kinds {', '.join(settings.layers)}.")
    with meter("Calibrating", len(batches) + len(names) * _TRIAL_BATCHES) as bar:
        for number, inputs in enumerate(batches, 1):
            for layer in layers.values():
                layer.watching = 1 / number
            trials = [*trials, (inputs, network(inputs))][-_TRIAL_BATCHES:]
            bar.advance(1)
        for layer in layers.values():
            layer.watching = 0
        harms = {}
        for name in names:
            enable(network, Int8(layers=(name,), **rounding))
            each = [network.discrepancy(network(inputs), expected) for inputs, expected in trials]
            harms[name] = float(torch.stack(each).mean())
            bar.advance(_TRIAL_BATCHES)

    sizes = {name: layers[name].layer.weight.numel() for name in names}
    chosen = _affordable(harms, sizes, settings.tolerance)
    enable(network, Int8(layers=tuple(name for name in names if name in chosen), **rounding))
    share = sum(sizes[name] for name in chosen) / sum(p.numel() for p in network.parameters())
    log.info("%d layers, with %.0f%% of the weights, become int8.", len(chosen), 100 * share)
    if kept := sorted(set(names) - chosen, key=lambda name: -harms[name]):
        log.info("These stay in float, since int8 harms them most: %s", ", ".join(kept))
    return network


def _affordable(harms: Mapping[str, float], sizes: Mapping[str, int], tolerance: float) -> set[str]:
    """Those that do least harm for their size, as far as the tolerance goes."""
    chosen, total = set(), 0.0
    for name in sorted(harms, key=lambda name: harms[name] / sizes[name]):
        if total + harms[name] <= tolerance:
            chosen.add(name)
            total += harms[name]
    return chosen
