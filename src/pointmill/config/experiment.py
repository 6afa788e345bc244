"""Everything that decides a training run. A run saves it, with derived values filled in."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from pointmill.config.data import Data
from pointmill.config.network import DEFAULT_NETWORK, Network
from pointmill.config.settings import Settings, validate
from pointmill.config.training import Training
from pointmill.config.tree import Tree, assign, leaves, merge, plain

FORMAT_VERSION = 1
DEFAULT_WRAPPER = "SegmentationWrapper"

# A later layer that sets one of these clears the others.
_RIVALS = (("time", "steps", "epochs"), ("learning_rate", "schedule"))
# A later layer that changes one of these starts the section afresh.
_KINDS = (("network", "name"), ("network", "preset"), ("training.schedule", "type"))

Layer = tuple[object, Mapping[str, Any]]  # what messages call it, and its settings


class Loading(Settings):
    batchsize: PositiveInt = 6  # crops in a step, for each process
    batchsize_eval: PositiveInt | None = None
    num_workers: NonNegativeInt = 0  # processes; with none, threads make the crops


class Experiment(Settings):
    format_version: int = FORMAT_VERSION
    data: Data = Data()
    data_wrapper: str | dict[Literal["warmup", "pretrain", "train", "val", "test"], str] = (
        DEFAULT_WRAPPER
    )
    dataloader: Loading = Loading()
    network: Network = DEFAULT_NETWORK
    training: Training = Training()

    @field_validator("format_version")
    @classmethod
    def _not_from_the_future(cls, version: int) -> int:
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"this pointmill reads configs up to {FORMAT_VERSION}; upgrade it")
        return version


def stack(layers: Sequence[Layer], overrides: Mapping[str, object] | None = None) -> Tree:
    """The layers, each over the one before, then values at dotted keys. The result is checked."""
    overrides = overrides or {}
    tree: dict[str, Any] = {}
    for _, layer in layers:
        tree = merge(_making_way(tree, dict(leaves(layer))), layer)
    tree = _making_way(tree, overrides)
    for key, value in overrides.items():
        assign(tree, key, plain(value))

    def owner_of(key: str) -> str:
        def names(keys: Sequence[str]) -> bool:
            return any(f"{k}.".startswith(f"{key}.") or key.startswith(f"{k}.") for k in keys)

        owners = [owner for owner, layer in layers if names([k for k, _ in leaves(layer)])]
        return "" if names(list(overrides)) or not (owners and owners[-1]) else f"{owners[-1]}: "

    validate(Experiment, tree, owner_of)
    return Tree.of(tree)


def experiment_of(*layers: Mapping[str, Any], **overrides: object) -> Experiment:
    return Experiment.model_validate(stack([("", layer) for layer in layers], overrides))


def _making_way(tree: Mapping[str, Any], later: Mapping[str, object]) -> dict[str, Any]:
    """Without what the later values, by dotted key, could not stand beside."""
    cleared = Tree.of(tree)
    given = {".".join(key.split(".")[:2]) for key, value in later.items() if value is not None}
    for rivals in _RIVALS:
        for chosen in (name for name in rivals if f"training.{name}" in given):
            for name in set(rivals) - {chosen}:
                if cleared.at(f"training.{name}") is not None:
                    del cleared["training"][name]
    for section, kind in _KINDS:
        new, old = later.get(f"{section}.{kind}"), cleared.at(f"{section}.{kind}")
        if new and new != old and (old or kind == "preset") and cleared.at(section):
            network = cleared.at("network.name") if kind == "preset" else None
            assign(cleared, section, {"name": network} if network else {})
    return dict(plain(cleared))
