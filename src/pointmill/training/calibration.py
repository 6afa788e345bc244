"""Ranges for int8 from real batches, and the layers that are better left in float."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pointmill.config.quantization import Int8, Quantization, Rounding
from pointmill.errors import PointmillError
from pointmill.networks.int8 import Int8Layer, enable, int8_layers, make_quantizable, set_watching
from pointmill.networks.network import TaskNetwork
from pointmill.progress import log, meter

Inputs = Mapping[str, Tensor]

_TRIAL_BATCHES = 2
_OUT_OF_PROPORTION = 10  # times the mean harm for the gain


@torch.no_grad()
def quantized(
    original: TaskNetwork, batches: Sequence[Inputs], probe: Inputs, settings: Quantization
) -> TaskNetwork:
    """A range is the mean of those of the batches, so that no one outlier sets it.

    Harm is also measured on `probe`, which is wider than a crop, as inputs in production are.
    """
    rounding = settings.model_dump(include={*Rounding.model_fields})
    network = copy.deepcopy(original).cpu()
    make_quantizable(network, Int8(layers=(), **rounding))
    network.to(next(original.parameters()).device)
    layers, trials = int8_layers(network), list[tuple[Inputs, object]]()
    names = [name for name, layer in layers.items() if layer.kind in settings.layers]
    if not names:
        raise PointmillError(f"The network has no layer of the kinds {', '.join(settings.layers)}.")
    with meter("Calibrating", len(batches) + len(names)) as bar:
        for number, inputs in enumerate(batches, 1):
            set_watching(network, 1 / number)
            trials = [*trials, (inputs, network(inputs))][-_TRIAL_BATCHES:]
            bar.advance(1)
        set_watching(network, 0)
        trials.append((probe, network(probe)))
        harms = {}
        for name in names:
            enable(network, Int8(layers=(name,), **rounding))
            each = [network.discrepancy(network(inputs), expected) for inputs, expected in trials]
            harms[name] = float(torch.stack(each).mean())
            log.debug("int8 in %s alone: %.2g", name, harms[name])
            bar.advance(1)

    sizes = {name: layers[name].layer.weight.numel() for name in names}
    chosen = _affordable(harms, layers, settings.tolerance)
    enable(network, Int8(layers=tuple(name for name in names if name in chosen), **rounding))
    share = sum(sizes[name] for name in chosen) / sum(p.numel() for p in network.parameters())
    log.info("%d layers, with %.0f%% of the weights, become int8.", len(chosen), 100 * share)
    if kept := sorted(set(names) - chosen, key=lambda name: -harms[name]):
        log.info("These stay in float, where int8 does most harm for its gain: %s", ", ".join(kept))
    return network


def _affordable(
    harms: Mapping[str, float], layers: Mapping[str, Int8Layer], tolerance: float
) -> set[str]:
    """Those that do least harm for their share of the work or of the weights."""
    gains = np.array([[layers[name].work, layers[name].layer.weight.numel()] for name in harms])
    shares = dict(zip(harms, (gains / gains.sum(axis=0)).max(axis=1), strict=True))
    chosen = set()
    total = 0.0
    worst = _OUT_OF_PROPORTION * sum(harms.values())
    for name in sorted(harms, key=lambda name: harms[name] / shares[name]):
        if total + harms[name] <= tolerance and harms[name] / shares[name] <= worst:
            chosen.add(name)
            total += harms[name]
    return chosen
