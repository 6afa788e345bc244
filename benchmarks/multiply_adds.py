"""The multiply-adds that a model spends on each point of a file, context network included."""

from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from pointmill.formats import open_cloud
from pointmill.segmentation import context_network
from pointmill.segmentation.inference import TiledInference
from pointmill.segmentation.options import Options
from pointmill.segmentation.train.context_unet import ContextUNet
from pointmill.training.weights import load_network


def multiply_adds(model: Path, tile: Path) -> float:
    """Those of all matrix products and convolutions, as PyTorch counts them."""
    network, source, flops = load_network(model), open_cloud(tile), Counter()
    inputs_of = context_network.context_inputs

    def counted(run, inputs):
        with FlopCounterMode(display=False) as counter:
            outputs = run(inputs)
        flops["all"] += counter.get_total_flops()
        return outputs

    def counting_inputs(grids):
        cells = inputs_of(grids)
        counted(ContextUNet().eval(), {"cells": torch.from_numpy(cells[None])})
        return cells

    inference = TiledInference(network.spec, lambda x: counted(network.run, x), Options(threads=1))
    with patch.object(context_network, "context_inputs", counting_inputs):
        inference.scores(source)
    return flops["all"] / 2 / source.count
