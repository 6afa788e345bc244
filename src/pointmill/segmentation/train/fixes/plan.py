"""The settings of a run that learns from corrections: its classes, its tiles and its defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pointmill.config.classes import IGNORED, Classes, code_name
from pointmill.config.data import SPLITS
from pointmill.config.experiment import experiment_of, stack
from pointmill.config.tree import INHERITED, Tree
from pointmill.datasets.entries import entries
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import find_clouds
from pointmill.formats.projection import upright
from pointmill.formats.source import ReadOptions, Source, log_assumptions
from pointmill.progress import counted, log, meter
from pointmill.segmentation.config import NO_AUGMENTATION, SegmentationExperiment
from pointmill.segmentation.correcting import codes_fit, read_fixes
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.train.fixes.data import MOST_CLASSES
from pointmill.segmentation.train.plan import make_plan
from pointmill.training.weights import load_network

if TYPE_CHECKING:
    from pointmill.formats.fixes import Fixes

_MOST_OTHER_TILES = 6
_DEFAULTS = {
    "data_wrapper": "CorrectionWrapper",
    "dataloader": {"batchsize": 6},
    "training": {
        "steps": 300,
        "learning_rate": 0.002,
        "optimizer": {"weight_decay": 0},
        "consistency": 0,
        "scored_points": 4000,
        "class_balance": 0.6,
        # So mild that the error is still there to be learnt from.
        "augmentation": NO_AUGMENTATION
        | {"rotate": True, "mirror": True, "scale": 0.1, "thinning": 0.7, "brightness": 0.1},
    },
}


def plan_learning(
    request: Mapping[str, Any], threads: int, inherited: Mapping[str, Any]
) -> SegmentationExperiment:
    """The request with nothing left to derive. `inherited` has the settings of its model."""
    asked: SegmentationExperiment = experiment_of(request)
    if not (init := asked.training.init):
        raise PointmillError("Corrections are learnt by a model. Name it, as in --init aerial.")
    if asked.training.loss or asked.training.class_weights:
        raise PointmillError("Corrections have a loss of their own. Leave out yours.")
    spec = load_network(Path(init)).spec
    assert isinstance(spec, SegmentationSpec)
    classes = _with_named(spec.scheme, asked.data.classes or {})
    fixes = read_fixes(Path(asked.training.fixes or ""), classes)
    new = [code for code in fixes.codes if classes.index_of_code[code] == IGNORED]
    classes = _with_named(classes, {code_name(code, classes.follows_las): [code] for code in new})
    for name, codes in classes.as_dict().items():
        if name not in spec.classes and set(codes).isdisjoint(fixes.codes):
            raise PointmillError(
                f"{fixes.path}: no polygon has the class {name}. Draw one, or leave it out."
            )
    if len(classes) > MOST_CLASSES:
        raise PointmillError(f"A model that learns corrections has {MOST_CLASSES} classes at most.")

    listed = entries(Tree.of(request), "train")
    inputs = [path for entry in listed for path in entry.at("options.tiles") or [entry.path]]
    if not (inputs and all(inputs)):
        raise PointmillError("There are no tiles to learn from. Give data.path.")
    paths = [path.absolute() for path in find_clouds(inputs)]
    hints = experiment_of({"data": {"train": [listed[0]]}}).data.train[0].hints
    corrected = _touched(paths, hints, fixes, threads)
    others = [path for path in paths if path not in corrected]
    others = others[:: len(others) // _MOST_OTHER_TILES + 1]
    log.info(
        "Learning %s on %s, with the model's own answers there and on %s.",
        counted(len(fixes.edits()), "correction"),
        counted(len(corrected), "tile"),
        counted(len(others), "other"),
    )

    files = {"tiles": map(Path, inputs), "corrected": corrected, "others": others}
    options = {key: [str(path.absolute()) for path in own] for key, own in files.items()}
    entry = {**listed[0], "name": "Corrected", "options": options}
    kept = spec.model_dump(include={"density", "keep", "class_bias", "priors"})
    derived = {
        "data": {split: [] for split in SPLITS}
        | {"train": [entry], "val": [entry], "classes": classes.as_dict() | {INHERITED: False}},
        "training": {"fixes": str(fixes.path.absolute())},
    }
    layers: list[Mapping[str, Any]] = [_DEFAULTS, {"data": kept}, request, derived]
    return make_plan(stack([("", layer) for layer in layers]), threads, inherited=inherited)


def _with_named(classes: Classes, more: Mapping[str, list[int]]) -> Classes:
    """The model's classes, and after them those of `more` that it lacks."""
    known = {name.casefold(): name for name in classes.names}
    merged = classes.as_dict()
    for name, codes in more.items():
        own = merged.setdefault(known.get(name.casefold(), name), [])
        own += [code for code in codes if code not in own]
    return Classes.of(merged, classes.indoor)


def _touched(paths: list[Path], hints: ReadOptions, fixes: "Fixes", threads: int) -> list[Path]:
    """The files that have a point in a polygon. It warns of the polygons that have none."""
    files = [open_cloud(path, hints) for path in paths]
    log_assumptions(assumption for file in files for assumption in file.assumptions())
    near = [file for file in files if fixes.placed_on(file).within(file.stored_plan)]
    hits, touched = np.zeros((len(fixes.polygons), 2), np.int64), dict[Path, None]()
    with meter("Finding the corrections", sum(file.count for file in near), "points") as bar:
        for file in near:
            placed = fixes.placed_on(file)
            for chunk in file.stored_chunks([], threads):
                for index, covered in placed.covering(upright(chunk.xyz, file.up)):
                    hits[index] += len(covered)
                    touched |= {file.path: None} if len(covered) else {}
                bar.advance(len(chunk))
    if not touched:
        raise PointmillError(
            f"{fixes.path}: no polygon touches a point of these tiles. Give the tiles that were "
            "corrected, and check the polygons' CRS, z_min and z_max."
        )
    fixes.warn_of_idle(hits)
    if narrow := next((file for file in files if not codes_fit(fixes, file)), None):
        _warn_of_large_code(fixes, narrow)
    return list(touched)


def _warn_of_large_code(fixes: "Fixes", file: Source) -> None:
    from pointmill.formats.fixes import describe_limit, name_polygons  # it needs an extra

    code = fixes.codes[-1]
    log.warning(
        "%s: the model will learn the code %d from %s, but %s",
        fixes.path,
        code,
        name_polygons([fix.number for fix in fixes.polygons if fix.code == code]),
        describe_limit(file),
    )
