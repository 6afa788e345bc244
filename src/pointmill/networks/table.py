"""The networks by name. Their sizes are in `config.network` and `config.detector`."""

from typing import Any

import torch

from pointmill.networks.dela import DeLA
from pointmill.networks.detectors import CenterPoint, PointPillars
from pointmill.networks.network import Net
from pointmill.networks.randlanet import RandLANet

NETWORKS: dict[str, type[Net]] = {
    kind.__name__: kind for kind in (DeLA, RandLANet, CenterPoint, PointPillars)
}


def build_network(spec: Any, seed: int = 0) -> Net:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[spec.network.name](spec)
