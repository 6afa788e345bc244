"""Cutting a batch's files: what goes into which output, and what a rerun can skip."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np
import shapely

from pointmill.addresses import full_path
from pointmill.collection.cache import Cache, Receipt, cache_key
from pointmill.collection.catalog import Catalog
from pointmill.collection.cutting.pieces import TILE, Split, Splitting, pieces_key
from pointmill.collection.cutting.styles import Style
from pointmill.collection.cutting.tiles import Tile, write_tiles
from pointmill.collection.executor import Executor, Task
from pointmill.collection.folders import TileFolder
from pointmill.collection.locating import wanted_of
from pointmill.collection.region import Region
from pointmill.collection.targets import (
    OutputGuard,
    PathLike,
    folder_of,
    names_folder,
    plan_targets,
)
from pointmill.errors import OverwriteError, PointmillError
from pointmill.formats.finding import some_names
from pointmill.formats.las.layout import STANDARD_TIME, Layout, Tally
from pointmill.formats.las.records import Recasting, RecordReader, layout_of
from pointmill.formats.source import Source
from pointmill.formats.table import RESULT_FORMATS, converted_name, creator_for, is_copc_name
from pointmill.outputs import RECORDS, Output
from pointmill.progress import counted, log, notice
from pointmill.storage import require_space

_SPLITTING = 0.9  # of the time
_BATCH_TILES, _BATCH_POINTS = 16, 4_000_000
_PACKED_BYTES = 8  # for a point of LAZ


@dataclass(frozen=True)
class Cut:
    """What was written, or was up to date."""

    tiles: Mapping[Path, Tally]
    codes: Mapping[Path, np.ndarray]  # by input: its points in any tile, by their old codes
    outputs: Mapping[Path, Path]  # by input, if it has one to itself
    renewed: set[Path]  # the inputs of the tiles that had to be written

    @property
    def points(self) -> int:
        return sum(tally.count for tally in self.tiles.values())


class Cutter:
    """Writes a catalog's points, or those of its results, into `out`. Making one checks that."""

    def __init__(
        self,
        catalog: Catalog,
        region: Region,
        style: Style,
        out: PathLike,
        overwrite: bool,
        delivery: Path | None = None,
    ) -> None:
        self._delivery, self._mark = delivery, repr(region) if region.cuts else None
        self._catalog, self._region, self._overwrite = catalog, region, overwrite
        self._folder, self._is_folder = folder_of(out), names_folder(out)
        if region.grid and not self._is_folder:
            raise PointmillError(f"{out}: one file cannot take the tiles of --grid. Name a folder.")
        paths = [path for path in catalog.files if path not in catalog.context]
        were_las = {path.suffix.lower() == ".las" for path in paths} == {True}
        self._style, self._suffix = (
            style,
            RESULT_FORMATS[style.format or ("las" if were_las else "laz")],
        )
        if not self._is_folder:
            self._suffix = _suffix_of(Path(out), style)

        def name(path: Path) -> str:
            return converted_name(
                path, style.format or ("las" if path.suffix.lower() == ".las" else "laz")
            )

        self.targets = {} if region.grid or not paths else plan_targets(paths, out, name)
        self._guard = OutputGuard([*catalog.inputs, *catalog.side_files])
        for path, target in self.targets.items():
            self._guard.claim(path, target)
            Output.claim(target, overwrite=overwrite)
        own = "" if self._is_folder else Path(out).name
        self._cache = Cache(self._folder / RECORDS / f"{own}.cut", catalog.paths)

    def claim(self, target: Path, inputs: Sequence[Path]) -> Output:
        output = Output.claim(target, overwrite=self._overwrite, source=inputs)
        return replace(output, copc=self._style.format == "copc").absolute()

    def run(self, files: Mapping[Path, Source], executor: Executor, share: float) -> Cut:
        """Cut these files, by input, and advance the meter by `share`."""
        catalog, cache = self._catalog, self._cache
        work = self._splittings({p: f for p, f in files.items() if p not in catalog.context})
        splits = {p: Split.load(cache, own.key) for p, own in work.items() if own.key in cache}
        due = [path for path in work if path not in splits]
        while True:  # a file that is read again may fail, which changes its tiles
            splits |= self._split(
                {p: work[p] for p in due}, executor, share * _SPLITTING * bool(due)
            )
            splits = {path: splits[path] for path in work if not catalog.has_failed(path)}
            share *= 1 - _SPLITTING * bool(due)
            written, plans = self._plan(splits, work)
            needed = dict.fromkeys(path for plan in plans for path in plan.inputs)
            if not (due := [path for path in needed if pieces_key(work[path].key) not in cache]):
                break
        for plan, row in self._write(plans, executor, share):
            plan.receipt.write_of(plan.inputs, tally=row.tolist(), cut=self._mark)
            written[plan.receipt.output] = Tally(row)
        cache.keep_only({own.key for own in splits.values()})
        if self._is_folder:
            folder = TileFolder(self._folder, self._folder, self._delivery)
            folder.supersede(written, self._given - self._failed, self._mark)
        codes = {path: own.codes for path, own in splits.items()}
        outputs = {path: own for path, own in self.targets.items() if own in written}
        cut = Cut(dict(sorted(written.items())), codes, outputs, {*needed})
        self._say(cut, splits)
        return cut

    def _splittings(self, files: Mapping[Path, Source]) -> dict[Path, Splitting]:
        catalog, region, layouts, boxes = self._catalog, self._region, {}, {}
        for path, file in files.items():
            with catalog.isolating(path):
                reprojection = catalog.reprojections.get(path)
                layouts[path] = layout_of(file, reprojection, self._style.minor)
                boxes[path] = (
                    reprojection.bounds(file.stored_bounds) if reprojection else file.stored_bounds
                )
        stated = dict[Path, np.ndarray]()
        filled = [path for path in layouts if files[path].count]
        others: dict[Path, list[np.ndarray]] = defaultdict(list)
        if region.grid and filled:
            corners = np.nan_to_num(np.concatenate([boxes[path] for path in filled]))
            named = sorted(filled, key=lambda path: not files[path].crs.wkt)
            shared = _shared_layout(
                [layouts[p] for p in named], np.array([corners.min(0), corners.max(0)])
            )
            layouts = dict.fromkeys(layouts, shared)
            plans = corners[:, :2].reshape(-1, 2, 2) + np.array([[-0.6], [0.6]]) * shared.scales[:2]
            stated = dict(zip(filled, plans, strict=True)) if len(filled) > 1 else {}
            shapes = shapely.box(*plans.reshape(-1, 4).T)
            for first, second in sorted(shapely.STRtree(shapes).query(shapes).T.tolist()):
                others[filled[first]] += [plans[second]] * (first != second)
        wanted, work = wanted_of(region, 0), {}
        for path, layout in layouts.items():
            file, packs = files[path], self._compresses(self.targets.get(path))
            reader = cast(RecordReader, file.reader)
            recasting = Recasting(
                reader.layout, layout, catalog.reprojections.get(path), self._style.codes
            )
            key = cache_key(file.identity(), recasting, region, packs, *others[path])
            work[path] = Splitting(
                reader,
                recasting,
                region,
                wanted(file),
                stated.get(path),
                others[path],
                packs,
                self._cache,
                key,
            )
            if reader.other_content:
                log.warning("%s: the results lack %s.", file.name, ", ".join(reader.other_content))
        return work

    def _split(
        self, work: Mapping[Path, Splitting], executor: Executor, share: float
    ) -> dict[Path, Split]:
        if self._region.limit is None:
            sizes = (
                w.reader.count * (_PACKED_BYTES if w.compresses else 2 * w.recasting.new.size)
                for w in work.values()
            )
            require_space(self._folder, sum(sizes), "Cutting the points")
        tasks = [
            Task(p, own, own.reader.count, own.reader.fetches_for(own.wanted))
            for p, own in work.items()
        ]
        splits = {}
        for path, result in executor.map(tasks, share):
            if isinstance(result, PointmillError):
                self._catalog.drop(path, result)
            else:
                splits[path] = result
        return splits

    def _plan(
        self, splits: Mapping[Path, Split], work: Mapping[Path, Splitting]
    ) -> tuple[dict[Path, Tally], list["_Plan"]]:
        """The tiles that stay as they are, and those to write."""
        members: dict[Path, dict[Path, int]] = defaultdict(dict)
        for path, split in splits.items():
            for number, name in enumerate(split.names.tolist()):
                members[self._folder / f"{name}{self._suffix}" if name else self.targets[path]][
                    path
                ] = number
        written, plans = {}, []
        for target, numbers in members.items():
            self._guard.claim(next(iter(numbers)) if self.targets else target.name, target)
            key = cache_key(self._style.format, [splits[path].key for path in numbers])
            receipt = Receipt(target, self._folder, key)
            if (saved := receipt.read() or self._more_complete(receipt)) and "tally" in saved:
                written[target] = Tally(np.array(saved["tally"], np.int64))
                continue
            output = self.claim(target, [*numbers])
            tally, parts = Tally(), []
            for path, number in numbers.items():
                split = splits[path]
                tally.merge(Tally(split.tallies[number]))
                parts.append((split.key, split.pieces[split.pieces[:, TILE] == number]))
            layout = work[next(iter(numbers))].recasting.new
            plans.append(_Plan(Tile(output, layout, parts, tally.row), receipt, [*numbers]))
        return written, plans

    def _more_complete(self, receipt: Receipt) -> Mapping[str, object] | None:
        """The receipt of an earlier tile that has points of a file which has now failed.

        Raise if it has some of a file that was not given, since they might be lost for good.
        """
        if not (self._region.grid and receipt.output.exists()):
            return None
        inputs = receipt.inputs(self._given)
        if (others := [path for path in inputs if path not in self._given]) and not self._overwrite:
            raise OverwriteError(
                f"{receipt.output} has points of {some_names(others)}, which this command was not "
                "given. Give all the files of the survey, write elsewhere, or give --overwrite."
            )
        return receipt.saved() if any(path in self._failed for path in inputs) else None

    def _write(
        self, plans: Sequence["_Plan"], executor: Executor, share: float
    ) -> Iterator[tuple["_Plan", np.ndarray]]:
        tasks = []
        for batch in _batches(plans, self._compresses):
            tiles = [plan.tile for plan in batch]
            call = partial(write_tiles, tiles, self._compresses(tiles[0].output.path), self._cache)
            tasks.append(Task(batch, call, sum(tile.points for tile in tiles) or 1))
        for batch, rows in executor.map(tasks, share):
            if isinstance(rows, PointmillError):
                raise rows
            yield from zip(batch, rows, strict=True)

    def _say(self, cut: Cut, splits: Mapping[Path, Split]) -> None:
        if astray := sum(int(own.astray) for own in splits.values()):
            log.warning(
                "No tile of the index holds %s, which are left out.", counted(astray, "point")
            )
        for path in (path for path, own in splits.items() if own.beyond):
            log.warning(
                "%s has points beyond the bounds in its header. Any of those that another file "
                "has too are written twice.",
                path,
            )
        twice = sum(int(own.sum()) for own in cut.codes.values()) - cut.points
        if twice > 0:
            notice("%s that several files have are written once.", counted(twice, "point"))
        if self._region.limit is not None and not (cut.tiles or self._failed):
            raise PointmillError("No point lies in the area. Check its place and its CRS.")

    def _compresses(self, target: Path | None) -> bool:
        own = target or Path(f"tile{self._suffix}")
        return own.suffix.lower() == ".laz" and not (
            is_copc_name(own) or self._style.format == "copc"
        )

    @cached_property
    def _given(self) -> set[Path]:
        return set(map(full_path, self._catalog.inputs))

    @property
    def _failed(self) -> set[Path]:
        return set(map(full_path, filter(self._catalog.has_failed, self._catalog.outcomes)))


@dataclass(frozen=True)
class _Plan:
    tile: Tile
    receipt: Receipt
    inputs: list[Path]


def _suffix_of(path: Path, style: Style) -> str:
    """Check the name of a single output."""
    creator_for(path)
    wanted = Path(f"a{RESULT_FORMATS[style.format]}").suffix if style.format else path.suffix
    if path.suffix.lower() != wanted.lower():
        raise PointmillError(
            f"{path}: this is no name for {style.format}. End it in {wanted}, or leave out "
            "--format."
        )
    return path.suffix


def _shared_layout(layouts: Sequence[Layout], bounds: np.ndarray) -> Layout:
    shared = Layout.shared(layouts, bounds)
    timed = (own for own in layouts if "gps_time" in own.point_format.dimension_names)
    if len({own.encoding & STANDARD_TIME for own in timed}) > 1:
        log.warning("Some files have GPS week time and others standard time. The tiles mix them.")
    if not all(map(shared.has_grid_of, layouts)):
        notice(
            "The files' scales and offsets differ, so coordinates are rounded to %g.",
            shared.scales[0],
        )
    return shared


def _batches(plans: Sequence[_Plan], compresses: Callable[[Path], bool]) -> Iterator[list[_Plan]]:
    """Small tiles of LAZ go together, if they have one layout."""
    batch: list[_Plan] = []
    for plan in plans:
        is_full = (
            len(batch) == _BATCH_TILES or sum(own.tile.points for own in batch) > _BATCH_POINTS
        )
        is_alike = batch and batch[0].tile.layout is plan.tile.layout
        if batch and (is_full or not (is_alike and compresses(plan.tile.output.path))):
            yield batch
            batch = []
        batch.append(plan)
    yield from [batch] if batch else []
