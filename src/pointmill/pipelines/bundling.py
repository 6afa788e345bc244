"""From a checkpoint to a bundle that has been shown to match PyTorch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from pointmill.datasets.simulated import simulate
from pointmill.networks.graph import write_graph
from pointmill.pipelines.weights import restored
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import GRAPH, seal_bundle
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays
from pointmill.storage import atomic_folder
from pointmill.tasks.segmentation.inputs import OUTPUT, network_inputs
from pointmill.tasks.segmentation.spec import SegmentationSpec
from pointmill.tasks.segmentation.survey import Survey
from pointmill.training.checkpoint import Checkpoint

_TOLERANCE = 1e-3


def write_bundle(checkpoint_path: Path, out: Path) -> None:
    checkpoint = Checkpoint.load(checkpoint_path)
    network = restored(checkpoint.spec, checkpoint.weights, checkpoint_path)
    spec = network.spec

    def outputs(inputs: Arrays) -> Arrays:
        with torch.no_grad():
            return {OUTPUT: network(_tensors(inputs)).numpy()}

    log.info("Exporting the weights of step %d", checkpoint.step)
    probe, larger = _simulated_inputs(spec, 1_000), _simulated_inputs(spec, 20_000)
    with atomic_folder(out) as draft:
        write_graph(network, _tensors(larger), OUTPUT, draft / GRAPH)
        seal_bundle(
            draft,
            task=checkpoint.task,
            spec=spec.model_dump(mode="json"),
            metrics={"step": checkpoint.step, "validation": checkpoint.metrics},
            inputs=probe,
            outputs=outputs(probe),
            weights={name: tensor.numpy() for name, tensor in checkpoint.weights.items()},
            tolerance=_TOLERANCE,
        )
        exported = Runner(Artifact.open(draft), "onnxruntime", Setup(Device("cpu"), threads=1))
        exported.session.verify(larger, outputs(larger), _TOLERANCE)


def _simulated_inputs(spec: SegmentationSpec, pulses: int) -> Arrays:
    """Simulated, so that a bundle gives away none of the data that it was trained on."""
    size = max(np.sqrt(pulses / 2) * spec.voxel_size, 4 * spec.coarsest_voxel)
    cloud = simulate(size, pulses / size**2)
    with closing(Survey(spec, 2 * size, margin=0)) as survey, ThreadPoolExecutor(1) as pool:
        sum(survey.load(iter([cloud]), (), pool, 1))
        return network_inputs(survey.patch((0, 0))[0], spec)


def _tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
