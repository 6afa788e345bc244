"""The training recipe of segmentation: its first weights, and what its bundle is checked on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.nn import functional

from pointmill.config.classes import IGNORED
from pointmill.config.tree import Tree
from pointmill.datasets.simulated import simulate
from pointmill.datasets.simulated.rooms import simulate_room
from pointmill.errors import PointmillError
from pointmill.networks.network import TaskNetwork
from pointmill.progress import log
from pointmill.runtime.tensors import Arrays
from pointmill.segmentation.config import SegmentationExperiment
from pointmill.segmentation.features import network_inputs
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.tiling import lone_patch
from pointmill.segmentation.train import demo
from pointmill.segmentation.train.anchoring import AnchoredModule
from pointmill.segmentation.train.fixes.module import CorrectionModule
from pointmill.segmentation.train.fixes.plan import plan_learning
from pointmill.segmentation.train.losses import try_loss
from pointmill.segmentation.train.module import SegmentationModule
from pointmill.segmentation.train.plan import make_plan
from pointmill.segmentation.train.segmenter import Segmenter
from pointmill.segmentation.train.transforms import Transforms
from pointmill.segmentation.train.wrapper import warn_of_unlearnt_codes
from pointmill.training.task import Probes, TrainingRecipe
from pointmill.training.weights import new_network


def _plan(
    request: Mapping[str, Any], threads: int, seconds: float, inherited: Mapping[str, Any]
) -> SegmentationExperiment:
    if Tree.of(request).at("training.fixes"):
        return plan_learning(request, threads, inherited)
    # Quantisation keeps the split of the run that it starts from.
    is_new = request.get("quantization") is None
    return make_plan(request, threads, seconds, inherited, always_split=is_new)


def _module(experiment: SegmentationExperiment, *parts: Any) -> SegmentationModule:
    if experiment.training.fixes:
        return CorrectionModule(experiment, *parts)
    is_anchored = experiment.training.anchor and experiment.quantization is None
    return (AnchoredModule if is_anchored else SegmentationModule)(experiment, *parts)


def _init_network(
    experiment: SegmentationExperiment, pretrained: TaskNetwork | None
) -> TaskNetwork:
    spec, weights = SegmentationSpec.for_experiment(experiment), experiment.training.class_weights
    if weights and len(weights) != len(spec.classes):
        raise PointmillError(
            f"There are {len(weights)} class weights for {len(spec.classes)} classes. Match them."
        )
    if spec.priors and not spec.context_network:
        raise PointmillError("data.priors needs data.context_network. Give it, or leave both out.")
    if experiment.training.anchor and not experiment.training.init:
        raise PointmillError(
            "training.anchor holds a model to the one it starts from. Give --init."
        )
    try_loss(experiment.training, len(spec.classes))
    Transforms(experiment.training.transforms, spec.layout)  # raises if one does not fit
    network = new_network(spec, experiment.training.seed)
    if pretrained:
        assert isinstance(network, Segmenter)
        _transfer(pretrained, network)
    log.info("Voxels of %g m", spec.voxel_size)
    return network


def _settings_of(spec: SegmentationSpec) -> dict[str, Any]:
    """The settings that weights are tied to, as defaults for a run that starts from them."""
    tied = {"sensor", "voxel_size", "scales", "fields", "context_network", "check_feet"}
    data = {"context_network": None, **spec.model_dump(mode="json", include=tied)}
    return {"data": data, "network": spec.network.model_dump(mode="json")}


def _transfer(source: TaskNetwork, target: Segmenter) -> None:
    """Copy all weights. A class takes those of the class with its name, or else its LAS code.

    The target may have other numbers of blocks, and may add a context network.
    """
    old, new = source.spec, target.spec
    weights, fresh = source.state_dict(), target.state_dict()
    used = [{name for name, use in spec.fields if use != "unused"} for spec in (old, new)]
    tied = [(s.network.model_dump(exclude={"blocks"}), s.sensor, s.scales > 1) for s in (old, new)]
    context_differs = old.context_network not in (None, new.context_network)
    if tied[0] != tied[1] or used[0] != used[1] or context_differs:
        raise PointmillError(
            f"The model to start from is a {old.network.name} of widths {list(old.network.widths)} "
            f"for {old.sensor} scans, with {', '.join(sorted(used[0])) or 'no fields'}. Leave "
            "network, data.sensor, data.scales, data.fields and data.context_network as it has "
            "them, or leave out --init."
        )
    names = [name.casefold() for name in old.classes]
    both_las = old.scheme.follows_las and new.scheme.follows_las
    by_code = old.scheme.index_of_code if both_las else np.full(256, IGNORED)
    unseen, class_layer = [], target.class_layer()
    if not class_layer and list(old.classes) != list(new.classes):
        raise PointmillError(
            f"{new.network.name} has no linear layer with a row for each class, so it cannot start "
            "from a model of other classes. Keep that model's classes, or leave out --init."
        )
    for row, (name, codes) in enumerate(new.classes.items()):
        known = names.index(name.casefold()) if name.casefold() in names else by_code[codes[0]]
        if known < 0:
            unseen.append(name)
            continue
        for key in class_layer:
            fresh[key][row] = weights[key][known]
    for key in (fresh.keys() & weights.keys()) - set(class_layer):
        added = fresh[key].shape[-1] - weights[key].shape[-1] if fresh[key].ndim else 0
        fresh[key] = functional.pad(weights[key], (added, 0)) if added else weights[key]
    target.load_state_dict(fresh)
    if old.network.blocks != new.network.blocks:
        log.info("The model to start from has other blocks, so some are dropped or start afresh.")
    if unseen:
        log.info("New to the model that training starts from: %s", ", ".join(unseen))


def _probes(spec: SegmentationSpec) -> Probes:
    return Probes(_simulated_inputs(spec, 1_000), _simulated_inputs(spec, 20_000))


def _simulated_inputs(spec: SegmentationSpec, pulses: int) -> Arrays:
    size = max(np.sqrt(pulses / 2) * spec.voxel_size, 4 * spec.coarsest_voxel)
    if spec.sensor == "indoor":
        room = simulate_room(density=pulses / 100)
        cloud = replace(room, xyz=room.xyz * size / room.xyz.max())
    else:
        cloud = simulate(size, pulses / size**2)
    return network_inputs(lone_patch(cloud, spec, 2 * size), spec)


TRAINING = TrainingRecipe[SegmentationExperiment, SegmentationSpec, Segmenter](
    network=Segmenter,
    plan=_plan,
    settings_of=_settings_of,
    init_network=_init_network,
    module=_module,
    probes=_probes,
    demo_outputs=demo.output_names,
    run_demo=demo.run_demo,
    warn_of_late_labels=warn_of_unlearnt_codes,
)
