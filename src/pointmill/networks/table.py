"""The networks by name. Their sizes are in `config.network.PRESETS`."""

import torch

from pointmill.networks.dela import DeLA
from pointmill.networks.layers import Segmenter
from pointmill.networks.randlanet import RandLANet
from pointmill.tasks.segmentation.spec import SegmentationSpec

NETWORKS: dict[str, type[Segmenter]] = {"DeLA": DeLA, "RandLANet": RandLANet}


def build_network(spec: SegmentationSpec, seed: int = 0) -> Segmenter:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[spec.network.name](spec)
