"""The `convert` command: the same points, in another area, grid, CRS, format or version."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from pointmill.collection.cache import Receipt, cache_key
from pointmill.collection.catalog import Catalog
from pointmill.collection.cutting.run import Cutter
from pointmill.collection.cutting.styles import CodeMap, Style
from pointmill.collection.executor import Executor, Task, Worker
from pointmill.collection.locating import locate
from pointmill.collection.neighbours import require_one_date
from pointmill.collection.preparing import prepare
from pointmill.collection.region import Region
from pointmill.collection.report import Outcome, Report
from pointmill.collection.scope import AreaOption, GridOption, Scope
from pointmill.collection.targets import folder_of, inputs_home, names_folder, reserving
from pointmill.errors import NoSpaceError, PointmillError
from pointmill.formats.las.records import RecordReader
from pointmill.formats.source import ReadOptions, Source
from pointmill.formats.vpc import write_vpc
from pointmill.outputs import Output
from pointmill.progress import collecting_warnings, counted, meter
from pointmill.threads import thread_count

PathLike = str | os.PathLike[str]


def convert(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    area: AreaOption = None,
    grid: GridOption = None,
    to_crs: object = None,
    format: str | None = None,
    las_version: str | float | None = None,
    map_codes: CodeMap = None,
    units: str | None = None,
    crs: object = None,
    columns: str | Sequence[str] | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Copy the points of files, folders, globs or addresses into `out`, and classify nothing.

    `out` is a folder, a file for one input, or a `.vpc`, whose files go into a folder of its name.
    A bad file is listed in the report's `failed`.
    """
    scope, style = Scope.of(area, grid, to_crs), Style.of(format, las_version, map_codes)
    index = None
    if Path(out).suffix.lower() == ".vpc":
        if style.format not in (None, "las", "laz", "copc"):
            raise PointmillError(f"{out}: a virtual point cloud lists las, laz or copc.")
        index, out = Output.claim(Path(out), overwrite=overwrite), f"{Path(out).with_suffix('')}/"
    with collecting_warnings() as warnings, ExitStack() as stack:
        executor = stack.enter_context(closing(Executor(scheduler, thread_count(threads))))
        hints = ReadOptions.of(units, columns, crs=crs)
        catalog = Catalog(inputs, hints, True, inputs_home(out), scope.files)
        catalog.fatal = (NoSpaceError,)
        if scope:
            region = locate(catalog, scope, lengths=False, margin=0)
        else:
            region = Region()
            catalog.open(lambda file: file.count)
        cutter = Cutter(catalog, region, style, out, overwrite)
        stack.enter_context(reserving(out, cutter.targets.values()))
        plain = {}
        if not (scope or style.changes_points):  # they need not go through LAS
            others = [p for p, f in catalog.files.items() if not isinstance(f.reader, RecordReader)]
            plain = {path: catalog.files.pop(path) for path in others}
        prepare(catalog, region, executor, for_engine=False)
        if region.grid:
            require_one_date(list(catalog.files.values()), executor.threads)
        total = sum(file.count for file in (*catalog.files.values(), *plain.values()))
        executor.meter = stack.enter_context(meter("Converting", total, "points", whole=True))
        points = _copy(catalog, plain, cutter, executor)
        cut = cutter.run(catalog.files, executor, total - sum(f.count for f in plain.values()))
        for path in cut.codes:
            is_new = path in cut.renewed
            catalog.finish(Outcome(path, cut.outputs.get(path), "done" if is_new else "skipped"))
        outputs = sorted({*cut.tiles, *(o.output for o in catalog.outcomes.values() if o.output)})
        if index and outputs:
            write_vpc(index, outputs)
        catalog.tidy()
    points += cut.points
    return Report(
        files=[catalog.outcomes[path] for path in catalog.paths if path in catalog.outcomes],
        seconds=catalog.seconds,
        warnings=warnings,
        outputs=[*outputs, *([index.path] if index and outputs else [])],
        figures={"points": points},
        sentence=f"That is {counted(points, 'point')} in {counted(len(outputs), 'file')}.",
        folder=index.path if index else folder_of(out) if names_folder(out) else None,
    )


def _copy(
    catalog: Catalog, files: Mapping[Path, Source], cutter: Cutter, executor: Executor
) -> int:
    """Write files in the cutter's format, and return the number of their points."""
    tasks = []
    for path, file in files.items():
        with catalog.isolating(path):
            output = cutter.claim(cutter.targets[path], [path])
            receipt = Receipt(
                output.path, output.path.parent, cache_key(file.identity(), file.hints, output.copc)
            )
            if receipt.read():
                catalog.finish(Outcome(path, cutter.targets[path], "skipped"))
            else:
                file.check_output(output, [0])
                tasks.append(Task((path, receipt), partial(_copy_one, file, output), file.count))
    for (path, receipt), error in executor.map(tasks, sum(file.count for file in files.values())):
        if error:
            catalog.fail(path, error)
        else:
            receipt.write(files[path])
            catalog.finish(Outcome(path, cutter.targets[path], "done"))
    return sum(file.count for path, file in files.items() if not catalog.has_failed(path))


def _copy_one(file: Source, output: Output, worker: Worker) -> None:
    file.copy_to(output, worker.threads)
