"""How a detection run starts, and what its bundle is checked on."""

import math
from typing import Any

import numpy as np

from pointmill.config.detection import DetectionExperiment
from pointmill.datasets.simulated.drives import simulate_drive
from pointmill.errors import PointmillError
from pointmill.loaders.detection.plan import plan_detection
from pointmill.networks.network import Net
from pointmill.pipelines.detection.lesson import DetectionLesson
from pointmill.pipelines.task import Probes, Task
from pointmill.pipelines.weights import new_network
from pointmill.progress import log
from pointmill.runtime.tensors import Arrays
from pointmill.tasks.detection.closeups import closeup_inputs
from pointmill.tasks.detection.inputs import concatenate, pillar_inputs, scan_of
from pointmill.tasks.detection.spec import DetectionSpec

_BY_CLASS = ("head.", "refiner.setting.", "refiner.box_setting.")


def _settings_of(spec: DetectionSpec) -> dict[str, Any]:
    return {"data": {"shapes": spec.shapes}, "network": spec.network.model_dump(mode="json")}


def _start(experiment: DetectionExperiment, origin: Net | None) -> Net:
    network = new_network(DetectionSpec.for_experiment(experiment), experiment.training.seed)
    if origin is None:
        return network
    weights, fresh = origin.state_dict(), network.state_dict()
    if [n.casefold() for n in origin.spec.classes] != [n.casefold() for n in network.spec.classes]:
        log.info("The classes differ from the starting model's, so the last layers start afresh.")
        weights |= {name: value for name, value in fresh.items() if name.startswith(_BY_CLASS)}
    shapes = [{name: value.shape for name, value in own.items()} for own in (weights, fresh)]
    if shapes[0] != shapes[1]:
        raise PointmillError(
            f"The model to start from is a {origin.spec.network.name} of widths "
            f"{list(origin.spec.network.widths)}. Leave network as it has it, or leave out --init."
        )
    network.load_state_dict(weights)
    return network


def _probes(spec: DetectionSpec) -> Probes:
    small, whole = _simulated_inputs(spec, 32, 32, 1), spec.whole_grid
    more = 2 * spec.network.period
    larger = concatenate([_simulated_inputs(spec, 64 + more, 96 + more, 3)] * 2)
    return Probes(small, larger, math.ceil(whole.rows * whole.columns / small["canvas"].size / 2))


def _simulated_inputs(spec: DetectionSpec, columns: int, rows: int, boxes: int) -> Arrays:
    cloud, truth = simulate_drive(0)
    scan = scan_of(cloud)[::4]
    values = truth.values[:boxes]
    cell = spec.network.pillar_size
    x, y = (values[0, :2] - [columns * cell / 2, rows * cell / 2]).tolist()
    inputs = pillar_inputs(scan, spec.grid(x, y, columns * cell, rows * cell), spec)
    if spec.network.refinements:
        inputs |= closeup_inputs(scan, values, np.zeros(len(values), int), spec)
    return inputs


TASK = Task(plan_detection, _settings_of, _start, DetectionLesson, _probes)
