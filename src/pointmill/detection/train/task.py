"""The training recipe of detection: its first weights, and what its bundle is checked on."""

import math
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from pointmill.detection.config import DetectionExperiment
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.features import concatenate, network_inputs
from pointmill.detection.lifting import pictures_of
from pointmill.detection.roi import closeup_inputs
from pointmill.detection.scans import scan_of
from pointmill.detection.spec import DetectionSpec
from pointmill.detection.train import demo
from pointmill.detection.train.detectors import BoxDetector
from pointmill.detection.train.module import DetectionModule
from pointmill.detection.train.plan import plan_detection
from pointmill.errors import PointmillError
from pointmill.formats.cameras import View
from pointmill.networks.network import TaskNetwork
from pointmill.progress import log
from pointmill.runtime.tensors import Arrays
from pointmill.training.task import Probes, TrainingRecipe
from pointmill.training.weights import new_network


def _settings_of(spec: DetectionSpec) -> dict[str, Any]:
    data: dict[str, Any] = {"shapes": spec.shapes}
    if spec.network.conventions or spec.network.backbone == "voxels":
        data["range"] = spec.range
    return {"data": data, "network": spec.network.model_dump(mode="json")}


def _init_network(experiment: DetectionExperiment, pretrained: TaskNetwork | None) -> TaskNetwork:
    network = new_network(DetectionSpec.for_experiment(experiment), experiment.training.seed)
    if pretrained is None:
        if source := experiment.training.image_weights:
            assert isinstance(network, BoxDetector)
            assert network.fusion
            network.fusion.load_image_weights(source)
        return network
    weights, fresh = pretrained.state_dict(), network.state_dict()
    if [n.casefold() for n in pretrained.spec.classes] != [
        n.casefold() for n in network.spec.classes
    ]:
        assert isinstance(network, BoxDetector)
        assert isinstance(pretrained, BoxDetector)
        if (kept := _head_by_name(pretrained, network)) is None:
            log.info(
                "The classes differ from the starting model's, so the last layers start afresh."
            )
        own = network.class_layers()
        weights = {name: value for name, value in weights.items() if not name.startswith(own)}
        weights |= {name: value for name, value in fresh.items() if name.startswith(own)}
        weights |= kept or {}
    shapes = [{name: value.shape for name, value in own.items()} for own in (weights, fresh)]
    if shapes[0] != shapes[1]:
        old, new = (own.spec.network.model_dump(mode="json") for own in (pretrained, network))
        differing = ", ".join(f"{key} {old[key]}" for key in old if old[key] != new[key])
        raise PointmillError(
            f"The network differs from the one to start from, a {old['name']} with "
            f"{differing or 'another range'}. Leave network as it has it, or leave out --init."
        )
    network.load_state_dict(weights)
    return network


def _head_by_name(old: BoxDetector, new: BoxDetector) -> dict[str, Tensor] | None:
    """The weights of an imported head for some of its classes, in any order. None for others."""
    had, wanted = (getattr(own.coding, "channels", None) for own in (old, new))
    if not (had and wanted) or old.is_plug_in or old.spec.network != new.spec.network:
        return None
    if not (has_branches := new.spec.network.branches):
        had, wanted = [[*chain(*had)]], [[*chain(*wanted)]]
    weights = {}
    for number, channels in enumerate(wanted):
        found = next((n for n, own in enumerate(had) if all(c in own for c in channels)), None)
        if found is None:
            return None
        rows = [had[found].index(own) for own in channels]
        for key, value in old.head[found].state_dict().items():
            is_last = key.startswith("1.") or not has_branches
            weights[f"head.{number}.{key}"] = value[rows] if is_last else value
    return weights


def _probes(spec: DetectionSpec) -> Probes:
    side, more, whole = 32 * spec.network.canvas_stride, 2 * spec.network.period, spec.whole_grid
    small = _simulated_inputs(spec, side, side, 1)
    larger = concatenate([_simulated_inputs(spec, 2 * side + more, 3 * side + more, 3)] * 2)
    return Probes(small, larger, math.ceil(whole.rows * whole.columns / side**2 / 2))


def _simulated_inputs(spec: DetectionSpec, columns: int, rows: int, boxes: int) -> Arrays:
    cloud, truth = simulate_drive(0)
    scan, values, cell = scan_of(cloud)[::4], truth.values[:boxes], spec.network.pillar_size
    if spec.network.conventions or spec.network.backbone == "voxels":  # they see only their range
        shift = np.mean(np.reshape(spec.range, (2, 3)), axis=0) - values[0, :3]
        scan[:, :3] += shift
        values[:, :3] += shift
    x, y = (values[0, :2] - [columns * cell / 2, rows * cell / 2]).tolist()
    pictures = []
    if cameras := spec.network.cameras:  # the larger inputs have more and larger images
        size = cameras.period * (2 * boxes + 2), cameras.period * (boxes + 2)
        above = [[2, 0, 0, -2 * x], [0, 2, 0, -2 * y], [0, 0, -0.1, 1]]
        image = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        sized = cameras.model_copy(update={"image_size": size})
        pictures = pictures_of([View(image, np.array(above))], scan, sized)
    inputs = network_inputs(scan, spec.grid(x, y, columns * cell, rows * cell), spec, pictures)
    if spec.network.refinements:
        inputs |= closeup_inputs(scan, values, np.zeros(len(values), int), spec)
    return inputs


TRAINING = TrainingRecipe[DetectionExperiment, DetectionSpec, BoxDetector](
    network=BoxDetector,
    plan=plan_detection,
    settings_of=_settings_of,
    init_network=_init_network,
    module=DetectionModule,
    probes=_probes,
    demo_outputs=demo.output_names,
    run_demo=demo.run_demo,
)
