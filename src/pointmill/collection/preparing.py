"""Making a local file of each input that cannot be worked on as it is.

That is one to reproject, an EPT set, or one of which only a part lies near the area. These files
are kept, so that a rerun need not fetch or make them again.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import shapely

from pointmill.collection.cache import Cache, cache_key
from pointmill.collection.catalog import Catalog
from pointmill.collection.executor import Executor, Task, Worker
from pointmill.collection.locating import box_of, wanted_of, widened
from pointmill.collection.region import Region, lie_inside
from pointmill.collection.scope import MARGIN
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.conversion import convert
from pointmill.formats.las import laz
from pointmill.formats.las.file import LasFile
from pointmill.formats.las.layout import Tally
from pointmill.formats.las.records import Recasting, RecordReader, Wanted, layout_of
from pointmill.formats.protocol import InputFile
from pointmill.formats.source import ReadOptions, Source
from pointmill.formats.table import creator_for
from pointmill.outputs import Output
from pointmill.progress import meter

if TYPE_CHECKING:
    from pointmill.formats.reprojection import Reprojection

_MOSTLY, _NEARLY_ALL = 0.5, 0.95  # of a file's bounds, with which it is taken whole


def prepare(catalog: Catalog, region: Region, executor: Executor, *, for_engine: bool) -> None:
    """Put those files in the place of their inputs.

    If the points are only to be cut, no context is needed, and most files can be read as they are.
    """
    margin, tasks, keys = MARGIN * for_engine, [], dict[Path, str]()
    window = None if region.limit is None else widened(region, margin)
    wanted, cache = wanted_of(region, margin), catalog.prepared
    for path, file in catalog.files.items():
        reader, reprojection = file.reader, catalog.reprojections.get(path)
        if isinstance(reader, RecordReader):
            box = shapely.box(*np.nan_to_num(box_of(catalog, path)[:, :2]).ravel())
            share = 1.0 if window is None or not box.area else (box & window).area / box.area
            part = share if reader.is_indexed else 1.0  # that is read
            is_part = share < (_NEARLY_ALL if reader.is_indexed else _MOSTLY * for_engine)
            is_due = is_part or (for_engine and bool(reprojection or not reader.rewrites))
            fetches = reader.fetches_for(wanted(file))
        else:
            is_due, part, fetches = bool(reprojection) or not for_engine, 1.0, ()
        if is_due:
            excerpt = _Excerpt(reprojection, window, wanted(file))
            causes = file.identity(), file.hints, reprojection, window and window.wkb_hex
            keys[path] = key = cache_key(*causes)
            if key not in cache:
                call = partial(excerpt.write, file, cache, key)
                tasks.append(Task(path, call, file.count * part, fetches))
    catalog.kept_inputs.update(keys.values())
    earlier = executor.meter
    with meter("Reading the inputs", 1) as executor.meter:
        for path, error in executor.map(tasks, 1):
            if isinstance(error, PointmillError):
                catalog.drop(path, error)
    executor.meter = earlier
    for path in keys.keys() & catalog.files.keys():
        file, hints = catalog.files[path], catalog.files[path].hints.for_results()
        if catalog.reprojections.pop(path, None):
            hints = replace(hints, units=None, crs=None)
        reader = LasFile(_Prepared(cache.folder / keys[path], file.name), None)
        catalog.files[path] = Source(reader, hints, file)
    if window is not None:
        catalog.pass_over([path for path, file in catalog.files.items() if not file.count])


class _Prepared(InputFile):
    """A file in the cache, under the name of its input. Its own name is that of its causes."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path)
        self.name = name

    def identity(self) -> str:
        return self.path.name


@dataclass(frozen=True)
class _Excerpt:
    reprojection: "Reprojection | None"
    window: shapely.Geometry | None  # in the new coordinates
    wanted: Wanted | None

    def write(self, file: Source, cache: Cache, key: str, worker: Worker) -> None:
        with tempfile.TemporaryDirectory(prefix="pointmill-") as folder:
            if not isinstance(file.reader, RecordReader):
                draft = Output.unrecorded(Path(folder, "plain.las"))
                draft, wkt = (
                    replace(draft, draft_of=Path("LAS")),
                    file.georeference.wkt_in(file.units),
                )
                convert(file.reader, creator_for(draft.path), draft, None, worker.threads, wkt)
                file = open_cloud(draft.path, ReadOptions())
            self._copy(file, cache, key, worker)

    def _copy(self, file: Source, cache: Cache, key: str, worker: Worker) -> None:
        reader = cast(RecordReader, file.reader)
        layout, tally = layout_of(file, self.reprojection), Tally()
        recasting = Recasting(reader.layout, layout, self.reprojection)

        def blocks() -> Iterator[np.ndarray]:
            for records in reader.records(worker.threads, self.wanted):
                worker.advance(len(records))
                records = records.compress(
                    lie_inside(self.window, recasting.place(records)), axis=0
                )
                tally.add(records, layout.format_id)
                yield records

        with cache.writing(key, sync=True) as out, laz.writing(), layout.writing(out, tally, True):
            description = laz.describe(layout.point_format, layout.size)
            laz.encode(out, description, blocks(), worker.threads)
