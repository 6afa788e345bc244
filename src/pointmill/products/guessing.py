"""Surveys that keep their plants or buildings under other codes: the built-in model finds them."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointmill.collection.codes import Codes, Role
from pointmill.collection.executor import Task
from pointmill.collection.summary import Content, Summary
from pointmill.collection.survey import Reader
from pointmill.config.classes import UNLABELLED_CODES
from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.progress import notice

if TYPE_CHECKING:
    from pointmill.products.run import ProductRun

_WORDS = {Role.VEGETATION: "vegetation", Role.BUILDING: "buildings", Role.WIRE: "wires"}
_LEAST_UNKNOWN = 0.01  # of all the points
_MOST_KNOWN = 0.02  # of as many as are unknown; so few are a slip, and not the producer's scheme


def lacking_roles(
    summaries: Mapping[Path, Summary], files: Mapping[Path, Source], needed: set[Role], codes: Codes
) -> tuple[Role, ...]:
    """The needed roles that hardly any point has, while many have codes of no known meaning."""
    roles = np.sum([np.zeros(8), *(summary.roles for summary in summaries.values())], axis=0)
    wanted = needed & {Role.BUILDING, Role.WIRE, *[Role.VEGETATION] * (not codes.vegetation)}

    def lacking(unknown: float) -> tuple[Role, ...]:
        is_many = unknown > _LEAST_UNKNOWN * roles.sum()
        most = {role: _MOST_KNOWN * unknown * (role != Role.WIRE) for role in wanted}
        return tuple(role for role in sorted(wanted) if is_many and roles[role] <= most[role])

    if not lacking(roles[Role.UNKNOWN]):
        return ()
    from pointmill.segmentation.batch.run import classes_behind

    counts, is_unknown = np.zeros(256), codes.roles() == Role.UNKNOWN
    for path, summary in summaries.items():  # what a model has called "other" is known
        is_decided = np.isin(np.arange(256), UNLABELLED_CODES) & bool(
            classes_behind(files[path].path)
        )
        counts += summary.codes * (is_unknown & ~is_decided)
    if found := lacking(counts.sum()):
        notice(
            "No code stands for %s, so the built-in model says what the points of code %s are. If "
            "you know, give --vegetation-codes or --ignore-codes.",
            " or ".join(_WORDS[role] for role in found),
            ", ".join(map(str, np.flatnonzero(counts > _LEAST_UNKNOWN * counts.sum()))),
        )
    return found


def reader(run: "ProductRun", roles: tuple[Role, ...]) -> tuple[Content, Reader]:
    """The summaries in which the model gives these roles, and a function that makes them."""
    from pointmill.runtime.artifact import Artifact
    from pointmill.segmentation.batch.jobs import Jobs
    from pointmill.segmentation.classifier import Classifier
    from pointmill.segmentation.keeping import Keep
    from pointmill.segmentation.options import Options

    content, executor = replace(run.content, guessed=roles), run.executor

    def read(paths: list[Path], share: float) -> dict[Path, Summary]:
        if not paths:
            return {}
        files, summaries = [run.files[path] for path in paths], {}
        options = Options(threads=run.options.threads, keep=Keep.of("none"), hints=files[0].hints)
        classifier = Classifier(Artifact.open(Path("aerial")), options)
        classifier.prepare_for(files, executor)
        with closing(Jobs(classifier, list(run.files.values()))) as jobs:
            jobs.halos.expect([file.path for file in files], executor)
            calls = (replace(jobs.job(file.path), summary=(content, run.cache)) for file in files)
            for path, report in executor.map(list(map(Task, paths, calls)), share):
                if isinstance(report, PointmillError):
                    run.drop(path, report)
                elif report.summary:
                    summaries[path] = report.summary
        return summaries

    return content, read
