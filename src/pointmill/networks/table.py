"""The networks by name. Their sizes are in `config.network` and `config.detector`."""

from typing import Any

import torch

from pointmill.networks.dela import DeLA
from pointmill.networks.detectors import CenterPoint, PointPillars
from pointmill.networks.int8 import make_quantizable
from pointmill.networks.network import Net
from pointmill.networks.randlanet import RandLANet

NETWORKS: dict[str, type[Net]] = {
    kind.__name__: kind for kind in (DeLA, RandLANet, CenterPoint, PointPillars)
}


def build_network(spec: Any, seed: int = 0) -> Net:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = NETWORKS[spec.network.name](spec)
    if spec.int8:
        make_quantizable(network, spec.int8)
    return network
