"""From a checkpoint to a bundle that has been shown to match PyTorch."""

import copy
import gc
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from pointmill.config.tree import Tree
from pointmill.datasets import BENCHMARK_NAMES
from pointmill.errors import explaining_os_errors
from pointmill.networks.int8 import enable
from pointmill.networks.network import TaskNetwork
from pointmill.networks.onnx_export import write_graph
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import GRAPH, seal_bundle, signature_of
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.probes import difference
from pointmill.runtime.runner import Runner
from pointmill.storage import atomic_folder
from pointmill.training.bundle_folder import BUNDLE_FILES, record_manifest
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.export_faults import ExportError, explaining_engine, explaining_faults
from pointmill.training.task import Probes, get_training
from pointmill.training.weights import new_network

_TOLERANCE, _LEAST_INT8_TOLERANCE = 1e-3, 0.02
_STIRRED = 0.1  # the spread of the values that a trial gives to weights that start at zero


def write_bundle(checkpoint: Checkpoint, network: TaskNetwork, out: Path) -> None:
    """Export the network that was restored from `checkpoint`, and check it against PyTorch."""
    log.info("Exporting the weights%s", f" of step {checkpoint.step}" * bool(checkpoint.step))
    with atomic_folder(out, replace=False) as draft:
        _fill_bundle(checkpoint, network, draft)
        for name in BUNDLE_FILES if out.exists() else ():  # other files there are the user's
            shutil.move(draft / name, out / name)
    record_manifest(out)


def require_exportable(network: TaskNetwork) -> None:
    """Make a bundle of a network as a trial, so that no training is lost on one that has none.

    As at the end of a run, the network is built again from its spec and its weights.
    """
    log.info("Checking that %s can be exported", network.spec.network.name)
    task, spec = network.spec.TASK, network.spec.model_dump(mode="json")
    try:
        with explaining_faults(network, "its state dict does not restore it"):
            rebuilt = new_network(network.spec).eval()
            rebuilt.load_state_dict(network.state_dict())
        _stir(rebuilt)
        scratch = Path(tempfile.gettempdir())
        with (
            explaining_os_errors(scratch, "be written", "Set TMPDIR to a folder that has room."),
            tempfile.TemporaryDirectory(prefix="pointmill-") as folder,
        ):
            checkpoint = Checkpoint(task, spec, {}, 0, {}, rebuilt.state_dict())
            _fill_bundle(checkpoint, rebuilt, Path(folder))
    except ExportError as error:
        raise ExportError(f"{error} Nothing was trained.") from error.__cause__
    # The tracer leaves garbage with finalisers. Python before 3.11.8 may raise SystemError if
    # one of those runs while two of the loader's threads parse NumPy headers.
    gc.collect()


@torch.no_grad()
def _stir(network: TaskNetwork) -> None:
    """Give values to weights that are all zero, which would hide a fault in the layers before."""
    generator = torch.Generator().manual_seed(0)
    for weights in () if network.spec.int8 else network.parameters():
        if weights.is_floating_point() and not weights.any():
            weights.normal_(0, _STIRRED, generator=generator)


def _fill_bundle(checkpoint: Checkpoint, network: TaskNetwork, folder: Path) -> None:
    """Write a bundle into an empty folder, and run it on inputs of two sizes."""
    probes = get_training(checkpoint.task).probes(network.spec)
    with explaining_faults(network, "it fails in PyTorch, in evaluation mode"):
        outputs, larger_outputs = network.run(probes.small), network.run(probes.larger)
        tolerance = _rounding_tolerance(network, probes) if network.spec.int8 else _TOLERANCE
    with explaining_faults(network, "its state dict has more than NumPy's types of tensor"):
        weights = {name: tensor.numpy() for name, tensor in checkpoint.weights.items()}
    inputs = signature_of(probes.small, probes.larger)
    with explaining_faults(network, "PyTorch's exporter fails on it"):
        write_graph(network, probes.larger, inputs, folder / GRAPH)
    seal_bundle(
        folder,
        task=checkpoint.task,
        spec=network.spec.model_dump(mode="json"),
        metrics={"step": checkpoint.step, "validation": checkpoint.metrics, **_split(checkpoint)},
        inputs=probes.small,
        outputs=outputs,
        signature=(inputs, signature_of(outputs, larger_outputs)),
        weights=weights,
        tolerance=tolerance,
        norm="rms" if network.spec.int8 else "max",
        copies=probes.copies,
    )
    with explaining_engine(network, probes.larger, folder):
        exported = Runner(Artifact.open(folder), "onnxruntime", Setup(Device("cpu"), threads=1))
        exported.session.verify(probes.larger, larger_outputs)


def _split(checkpoint: Checkpoint) -> dict[str, Any]:
    """The options that chose a benchmark's validation data, so that `evaluate` keeps to them."""
    entries = [
        {"name": entry["name"], "options": entry["options"]}
        for entry in Tree.of(checkpoint.experiment).at("data.val", [])
        if entry.get("options") and entry["name"] in BENCHMARK_NAMES
    ]
    return {"split": entries} if entries else {}


def _rounding_tolerance(network: TaskNetwork, probes: Probes) -> float:
    """How far an engine's int8 outputs may be from PyTorch's.

    Two engines that round differently end up about as far apart as either is from float.
    """
    enable(unrounded := copy.deepcopy(network), network.spec.int8.model_copy(update={"layers": ()}))
    inputs = probes.small, probes.larger
    noise = max(difference(network.run(own), unrounded.run(own), "rms") for own in inputs)
    return round(max(2 * noise, _LEAST_INT8_TOLERANCE), 4)
