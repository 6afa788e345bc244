"""What `pointmill predict` does with its inputs, from top to bottom."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointmill.addresses import full_path
from pointmill.collection.catalog import Catalog
from pointmill.collection.cutting.styles import Style
from pointmill.collection.executor import Executor
from pointmill.collection.folders import TileFolder
from pointmill.collection.scope import Scope
from pointmill.collection.targets import PathLike, inputs_home, plan_targets, reserving
from pointmill.formats import open_cloud
from pointmill.formats.table import converted_name, is_ept_name
from pointmill.outputs import RECORDS
from pointmill.progress import collecting_warnings, meter
from pointmill.segmentation.batch.job import FileReport
from pointmill.segmentation.batch.report import BatchReport
from pointmill.segmentation.batch.run import Batch
from pointmill.segmentation.classifier import Classifier

if TYPE_CHECKING:
    from pointmill.collection.cutting.run import Cut

_CUTTING = 0.3  # of the time
_WHOLE, _AS_THEY_ARE = Scope(), Style()


def run_batch(
    classifier: Classifier,
    inputs: Iterable[PathLike],
    out: PathLike | None,
    scheduler: str | None = None,
    overwrite: bool = False,
    scope: Scope = _WHOLE,
    style: Style = _AS_THEY_ARE,
) -> BatchReport:
    """Classify files into `out`, going on past bad ones.

    With no `out`, the files are classified for their reports alone. Points that are to be cut are
    first classified file by file, as they would be otherwise, so that no tile's border shows.
    """
    with collecting_warnings() as warnings, ExitStack() as stack:
        executor = stack.enter_context(closing(Executor(scheduler, classifier.threads)))
        home = None if out is None else inputs_home(out)
        catalog = Catalog(inputs, classifier.options.hints, False, home, scope.files)
        place, targets, cutter = out, dict[Path, Path](), None
        is_plain = not (scope or style.changes_points or any(map(is_ept_name, catalog.paths)))
        if not is_plain:  # these load libraries that a plain run does without
            from pointmill.collection.cutting.run import Cutter
            from pointmill.collection.locating import locate
            from pointmill.collection.preparing import prepare

            region = locate(catalog, scope, lengths=False)
        if out is not None and home and (scope.cuts or style.changes_points):
            cutter, place = (
                Cutter(catalog, region, style, out, overwrite),
                f"{home / 'classified'}/",
            )
            classifier = classifier.without_format()
            inside = [path for path in catalog.files if path not in catalog.context]
            targets = plan_targets(inside, place, lambda path: converted_name(path, "laz"))
            stack.enter_context(reserving(out, [*cutter.targets.values(), *targets.values()]))
        elif out is not None:
            targets = plan_targets(catalog.paths, out, classifier.options.result_name)
            stack.enter_context(reserving(out, targets.values()))
        if not is_plain:
            prepare(catalog, region, executor, for_engine=True)
        catalog.open(classifier.check)
        batch = stack.enter_context(closing(Batch(classifier, catalog, place, targets, overwrite)))
        with meter("Classifying", batch.points, "points", whole=True) as executor.meter:
            batch.run(executor, batch.points * (1 - _CUTTING * bool(cutter)))
            if cutter:
                done = (p for p in catalog.files if p in targets and not catalog.has_failed(p))
                results = {
                    p: open_cloud(targets[p], catalog.files[p].hints.for_results()) for p in done
                }
                cut = cutter.run(results, executor, batch.points * _CUTTING)
                TileFolder(Path(place or ""), Path(place or "")).delete_others(targets.values())
        if out is not None and not cutter and (Path(out) / RECORDS / ".cut").exists():
            whole = {full_path(path) for path in targets if not catalog.has_failed(path)}
            TileFolder(Path(out), Path(out)).supersede(targets.values(), whole, None)
        catalog.tidy()
    report = batch.report(warnings)
    if not cutter:
        return report
    files = [_of_cut(file, cut) if file.input in cut.codes else file for file in report.files]
    return replace(report, files=files, outputs=[*cut.tiles], style=style)


def _of_cut(file: FileReport, cut: "Cut") -> FileReport:
    """A file's report, with only those of its points that are written."""
    counts = cut.codes[file.input]
    kept = {code for code, _ in file.kept} - {code for _, code, _ in file.changes}
    found = [(code, int(counts[code])) for code in np.flatnonzero(counts).tolist()]
    return replace(
        file,
        output=cut.outputs.get(file.input),
        status="done" if file.input in cut.renewed else file.status,
        points=int(counts.sum()),
        changes=[[code, code, points] for code, points in found if code not in kept],
        kept=[[code, points] for code, points in found if code in kept],
    )
