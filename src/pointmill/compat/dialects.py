"""From a config in any dialect, with overrides, to the settings that the user asked for."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from pointmill.compat.open3d import config as open3d
from pointmill.compat.openpcdet import config as openpcdet
from pointmill.compat.paddle3d import config as paddle3d
from pointmill.compat.translation import Translation
from pointmill.config.documents import read_layers
from pointmill.config.experiment import Experiment, Layer, TaskOf, stack
from pointmill.config.tree import Tree, assign, merge
from pointmill.errors import PointmillError
from pointmill.progress import log


def translate(
    layers: Sequence[Layer], overrides: Mapping[str, object], datasets: Collection[str]
) -> Translation | None:
    """Translate another tool's config; None if the layers are ours.

    Overrides of keys that are not ours go to the other tool's.
    """
    document = read_document(layers)
    theirs = document.keys() & (open3d.SECTIONS | paddle3d.SECTIONS | openpcdet.SECTIONS)
    if not theirs or document.keys() & Experiment.model_fields:
        return None
    for key, value in overrides.items():
        if not _is_ours(key):
            assign(document, key, value)
    dialect = open3d if theirs & {"dataset", "pipeline"} else paddle3d
    with well_formed(layers[-1][0]):
        return (openpcdet if theirs & openpcdet.SECTIONS else dialect).translate(document, datasets)


def read_document(layers: Sequence[Layer]) -> dict[str, Any]:
    document = reduce(merge, (layer for _, layer in layers), dict[str, Any]())
    with well_formed(owner := layers[-1][0] if layers else ""):
        return openpcdet.with_base(document, Path(str(owner)))


@contextmanager
def well_formed(owner: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ValueError, LookupError, ArithmeticError) as error:
        raise PointmillError(
            f"{owner}: a value has the wrong form for this kind of config ({error}). "
            "Compare it with a published one."
        ) from error


def read_request(
    config: Path | Mapping[str, Any],
    overrides: Mapping[str, object],
    datasets: Collection[str],
    task_of: TaskOf = lambda _: None,
) -> Tree:
    """The settings of a config and its overrides: checked, but without defaults.

    What another tool's config loses on the way is logged.
    """
    layers: Sequence[Layer]
    layers = read_layers(config) if isinstance(config, Path) else [("", Tree.of(config))]
    if (translation := translate(layers, overrides, datasets)) is None:
        return stack(layers, overrides, task_of)

    owner = layers[-1][0] or f"The {translation.dialect} config"
    if translation.lacking:
        raise PointmillError(f"{owner}: pointmill has {'; '.join(translation.lacking)}.")
    ours = {key: value for key, value in overrides.items() if _is_ours(key)}
    if "data.path" in ours:
        for split in ("train", "val"):
            for entry in translation.settings.get("data", {}).get(split, []):
                entry.pop("path", None)
    request = stack([(owner, translation.settings)], ours, task_of)
    if translation.without_effect:
        log.warning(
            "%s: these keys have no effect: %s.", owner, ", ".join(translation.without_effect)
        )
    for difference in translation.differences:
        log.info("%s", difference)
    return request


def _is_ours(key: str) -> bool:
    return key.split(".")[0] in Experiment.model_fields
