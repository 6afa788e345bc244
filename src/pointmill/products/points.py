"""The points of a delivery: classified as `predict` does it, or copied with their own classes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from pointmill.cloud import INSTANCE, PointCloud, class_codes
from pointmill.collection.cache import Receipt, cache_key
from pointmill.collection.executor import Task, Worker
from pointmill.collection.summary import Summary
from pointmill.config.classes import Classes
from pointmill.config.settings import Settings
from pointmill.errors import OverwriteError, PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.projection import upright
from pointmill.formats.source import Source
from pointmill.formats.table import converted_name
from pointmill.outputs import Output
from pointmill.products.product import Names, option
from pointmill.products.run import ProductRun
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.engines.table import engine_name
from pointmill.segmentation.batch.job import FileReport
from pointmill.segmentation.batch.run import Batch, Sequel
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.correcting import read_fixes
from pointmill.segmentation.options import Options
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.storage import require_space

if TYPE_CHECKING:
    from pointmill.formats.fixes import Fixes
    from pointmill.products.order import General

_NEW_BYTES = 8  # for each point of a LAZ file that is made from another format, with its label


class PointOptions(Settings):
    """The options of the classified files, which are those of `predict`."""

    fixes: Path | None = option(
        None, "FILE", "Corrections, as polygons in a .gpkg, .geojson or .shp."
    )
    format: Literal["laz", "las", "copc"] = option(
        "laz", "NAME", "Of the points: laz, las or copc."
    )
    keep: str | int | Sequence[int] | None = option(
        None, "CODE,...", "More codes to leave as they are, or none to classify every point."
    )
    confidence: bool = option(False, "", "Add the probability of each point's class as a field.")
    height: bool = option(False, "", "Add each point's height above the ground as a field.")
    split_vegetation: bool = option(False, "", "Write vegetation as 3, 4 and 5, by its height.")
    vegetation_heights: str | Sequence[float] | None = option(
        None, "LOW,MEDIUM", "Split it at these heights in metres, not at 0.5,1.5."
    )
    instances: Names | None = option(
        None, "CLASS,...", "Add a number for each object of these classes."
    )

    def classifier(self, general: "General") -> Classifier | None:
        if str(general.model) == "none":
            if changed := self.model_dump(exclude={"format", "fixes"}, exclude_defaults=True):
                name = min(changed).replace("_", "-")
                raise PointmillError(
                    f"--{name} needs a model. Leave it out, or name a model in place of none."
                )
            return None
        artifact, own = Artifact.open(Path(general.model)), dict(self)
        own["split_vegetation"] = own.pop("vegetation_heights") or self.split_vegetation
        own["water"] = general.water
        own["keep"] = [self.keep] if isinstance(self.keep, int) else self.keep
        options = Options.of(
            SegmentationSpec.of(artifact.require_bundle()).scheme, general.hints, **own
        )
        named = general.model_dump(include={"device", "threads", "tile_size"})
        options = replace(options, engine=engine_name(general.engine), codes=general.codes, **named)
        return Classifier(artifact, options)

    def targets(self, run: ProductRun, folder: Path) -> dict[Path, Path]:
        targets = {path: folder / converted_name(path, self.format) for path in run.files}
        for path, target in targets.items():
            run.reserve(path, target)
        return targets


def classify(
    run: ProductRun,
    classifier: Classifier,
    folder: Path,
    targets: dict[Path, Path],
    share: float,
    floods: bool,
) -> dict[Path, Summary]:
    """Classify the run's files, which the results replace. Return the new ones' summaries.

    With `floods`, the points on a water body become water.
    """
    catalog, fatal = run.catalog, run.catalog.fatal
    for path, file in list(run.files.items()):
        try:
            classifier.check(file)
        except PointmillError as error:
            run.drop(path, error)
    catalog.fatal += (OverwriteError,)  # an edited result would leave a hole in every product
    has_numbers = any(INSTANCE in file.fields for file in run.files.values())
    is_seen = classifier.options.instances or not has_numbers  # it does not read a file's own
    sequel = Sequel(run.cache, run.needs, run.content if is_seen else None, floods)
    batch = Batch(
        classifier,
        catalog,
        f"{folder}/",
        targets,
        run.options.overwrite,
        sequel if run.has_products or floods else None,
    )
    with closing(batch):
        catalog.fatal = fatal
        _require_room(run, [path for path in run.files if path not in catalog.outcomes], folder)
        batch.run(run.executor, share)
    run.water, run.kept = next(iter(batch.waters.found.values()), None), batch.waters.kept
    for path in list(run.files):
        if catalog.has_failed(path):
            del run.files[path]
        else:
            run.files[path] = open_cloud(targets[path], catalog.hints.for_results())
    reports = (own for own in catalog.outcomes.values() if isinstance(own, FileReport))
    return {report.input: report.summary for report in reports if report.summary}


def copy(
    run: ProductRun, folder: Path, targets: dict[Path, Path], options: PointOptions, share: float
) -> None:
    """Write the run's files in the delivery's format. With corrections, the copies replace them."""
    tasks, fixes = [], read_fixes(options.fixes, Classes((), ())) if options.fixes else None
    if fixes:
        run.guard.protect(fixes.path)
    for path, file in run.files.items():
        key = cache_key(file.identity(), file.hints, *[fixes] * bool(fixes))
        if (receipt := Receipt(targets[path], folder, key)).read():
            run.note(path, receipt.output, is_new=False)
            continue
        output = Output.claim(receipt.output, overwrite=run.options.overwrite, source=path)
        output = replace(output, copc=options.format == "copc").absolute()
        call = partial(_copy, file, output, fixes and fixes.placed_on(file))
        tasks.append(Task((path, receipt), call, file.count))
    _require_room(run, [task.subject[0] for task in tasks], folder)
    hits = []
    for (path, receipt), result in run.executor.map(tasks, share):
        if isinstance(result, PointmillError):
            run.drop(path, result)
        else:
            receipt.write(run.files[path])
            run.note(path, receipt.output, is_new=True)
            hits.append(result)
    if fixes:
        if hits and len(hits) == len(targets):
            fixes.warn_of_idle(np.sum(hits, axis=0))
        hints = run.catalog.hints.for_results()
        run.files |= {path: open_cloud(targets[path], hints) for path in run.files}


def _copy(file: Source, output: Output, fixes: "Fixes | None", worker: Worker) -> np.ndarray:
    """Return the hits of the corrections."""
    stored, codes = list[PointCloud](), []
    reading = file.reading(["classification", "withheld"], worker.threads, stored.append)
    hits = np.zeros((len(fixes.polygons) if fixes else 0, 2), np.int64)
    for chunk in reading.chunks:
        xyz, own = upright(stored.pop(0).xyz, file.up), class_codes(chunk).copy()
        if fixes:
            free = chunk.fields["withheld"] == 0 if "withheld" in chunk.fields else slice(None)
            own[free], _, more = fixes.apply(xyz[free], own[free])
            hits += more
        codes.append(own)
        worker.advance(len(chunk))
    if fixes:
        file.check_output(output, {fix.code for fix in compress(fixes.polygons, hits[:, 1])})
    reading.write(output, ({"classification": own} for own in codes))
    return hits


def _require_room(run: ProductRun, paths: Sequence[Path], folder: Path) -> None:
    sizes = (min(p.stat().st_size, _NEW_BYTES * run.files[p].count) for p in paths)
    require_space(folder, sum(sizes) + run.scratch_bytes(paths), "This delivery")
