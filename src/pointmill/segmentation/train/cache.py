"""Training files, prepared once into a folder on disk from which crops can be read directly."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.crs import DEGREE
from pointmill.datasets.samples import Part, as_part, within
from pointmill.errors import PointmillError
from pointmill.formats.source import USUAL_INSTANCES, ReadOptions
from pointmill.geometry.squares import Square, group_by_square
from pointmill.geometry.voxels import voxelize
from pointmill.loaders.cache_folder import cache_folder, is_intact, new_entry
from pointmill.loaders.context import Ranks
from pointmill.loaders.sampling import seeded_order
from pointmill.progress import log, meter
from pointmill.segmentation.assumptions import check_units_and_axes
from pointmill.segmentation.datasets.strips import CELL_VOXELS, strips_of
from pointmill.segmentation.spec import SegmentationSpec, spec_for
from pointmill.segmentation.tiling import Patch, TiledCloud, fields_to_read
from pointmill.spill import require_scratch
from pointmill.storage import require_space
from pointmill.threads import map_ahead

_VERSION = 9  # of what is stored, including every step from a file to a `Patch`
_DENSE_SENSORS, _POINTS_PER_VOXEL = ("indoor", "terrestrial"), 6
_REMEDY = "Free some space, or set POINTMILL_CACHE to a folder on a larger disk."

# A run is the points of one cell. A tally is the number of them that have one code.
_RUN = np.dtype([("x", "<i8"), ("y", "<i8"), ("start", "<i8"), ("count", "<i8")])
_TALLY = np.dtype([("x", "<i8"), ("y", "<i8"), ("code", "u1"), ("count", "<i8")])


def _record(spec: SegmentationSpec) -> np.dtype:
    """The type of a stored point. x and y count from the corner of its cell."""
    features = spec.layout.width + spec.context_heights + spec.context_odds
    objects = [("object", "<u2")] * spec.layout.has_objects
    return np.dtype([("xyz", "<f4", 3), ("features", "<f2", features), ("code", "u1"), *objects])


_loading = threading.Lock()


def _load(path: Path) -> np.ndarray:
    with _loading:  # NumPy parses a header with `ast`, which threads break in Python up to 3.11.7
        return np.load(path)


class CachedFile:
    """The cached cells of one part of a file. Their index is read when needed, and never kept.

    `spec` has the voxel size that was chosen for the file.
    """

    def __init__(self, folder: Path, spec: SegmentationSpec, part: Part) -> None:
        self._folder, self.name = folder, part.file.path.name
        self._to_metres = part.file.to_metres
        self.spec = spec.model_copy(update={"voxel_size": float(_load(folder / "voxel.npy"))})
        self._cell = CELL_VOXELS * self.spec.voxel_size
        self.strips = strips_of(part, _load(folder / "runs.npy")["x"], self._cell)
        tallies = self.tallies()
        self.cells = len(np.unique(tallies["x"] + 1j * tallies["y"]))

    def place_of(self, corner: Square, side: int) -> tuple[str, str]:
        """The stored x and y of a point near the middle of a square of cells that has some."""
        runs = _load(self._folder / "runs.npy")
        runs = runs[self._holds(runs["x"])]
        cells = np.column_stack([runs["x"], runs["y"]])
        inside = np.flatnonzero(((cells >= corner) & (cells < np.add(corner, side))).all(axis=1))
        middle = np.average(cells[inside], axis=0, weights=runs["count"][inside])
        run, record = (
            inside[np.abs(cells[inside] - middle).sum(axis=1).argmin()],
            _record(self.spec),
        )
        offset = int(runs["start"][run]) * record.itemsize
        points = np.fromfile(self._folder / "points.bin", record, runs["count"][run], offset=offset)
        xyz = points["xyz"].mean(axis=0, dtype=float, keepdims=True)
        xyz[:, :2] += cells[run] * CELL_VOXELS * self.spec.voxel_size
        digits = 6 if self._to_metres.units.horizontal == DEGREE else 1
        x, y = self._to_metres.inverse(xyz)[0, :2]
        return f"{x:.{digits}f}", f"{y:.{digits}f}"

    def class_points(self, members: np.ndarray) -> np.ndarray:
        """The number of points in each class. `members` marks the classes of each code."""
        tallies = self.tallies()
        return np.asarray(tallies["count"] @ members[tallies["code"]])

    def tallies(self) -> np.ndarray:
        """The number of points with each code, in each cell of this part."""
        tallies = _load(self._folder / "tallies.npy")
        return tallies[self._holds(tallies["x"])]

    def read(self, corner: Square, side: int, margin: int = 0) -> Patch:
        """Read a square of cells. Its margin, also in cells, may reach outside this part."""
        runs = _load(self._folder / "runs.npy")
        x, y = runs["x"] - corner[0], runs["y"] - corner[1]
        outside = np.maximum(np.maximum(-x, x - side + 1), np.maximum(-y, y - side + 1))
        core = (outside <= 0) & self._holds(runs["x"])
        picked = np.flatnonzero(core | ((outside <= margin) & (margin > 0)))
        picked = picked[np.argsort(~core[picked], kind="stable")]

        records = np.empty(runs["count"][picked].sum(), _record(self.spec))
        rest = records.view(np.uint8).data
        with (self._folder / "points.bin").open("rb") as stream:
            for _, _, start, count in runs[picked].tolist():
                stream.seek(start * records.itemsize)
                rest = rest[stream.readinto(rest[: count * records.itemsize]) :]
        if len(rest):
            raise PointmillError(
                f"{self._folder}: this cache entry was cut while in use. Resume, to rebuild it."
            )

        xyz = np.ascontiguousarray(records["xyz"])
        for axis, steps in enumerate((x, y)):
            corners = (steps[picked] - side // 2) * CELL_VOXELS * self.spec.voxel_size
            xyz[:, axis] += np.repeat(corners.astype(np.float32), runs["count"][picked])
        xyz[:, 2] -= np.median(xyz[::16, 2]) // self.spec.coarsest_voxel * self.spec.coarsest_voxel
        features = records["features"].T.astype(np.float32, order="C")
        ends = np.cumsum([self.spec.layout.width, self.spec.context_heights])
        fields, heights, odds = np.split(features, ends)
        scored = int(runs["count"][core].sum())
        objects = records["object"].copy() if self.spec.layout.has_objects else None
        return Patch(xyz, fields, heights, odds, records["code"].copy(), scored, objects)

    def _holds(self, columns: np.ndarray) -> np.ndarray:
        return within(self.strips, (columns + 0.5) * self._cell)


def prepare(
    part: Part,
    spec: SegmentationSpec,
    skip: Collection[int],
    pool: Executor,
    threads: int,
    advance: Callable[[float], None],
) -> CachedFile:
    """Find the file in the cache, or put it there, without the points whose code is in `skip`.

    `advance` is called with fractions that add up to 1.
    """
    file = part.file
    if spec.layout.has_objects and not any(name in file.fields for name in USUAL_INSTANCES):
        raise PointmillError(
            f"{file.name}: to learn offsets, it needs the objects' numbers in a field "
            f"{' or '.join(USUAL_INSTANCES)}. Add one, or leave network.outputs out."
        )
    settings = spec.model_dump(
        exclude={
            "classes",
            "keep",
            "class_bias",
            "priors",
            "check_feet",
            "density",
            "network",
            "margin_voxels",
        }
    )
    settings |= {"objects": True} if spec.layout.has_objects else {}
    key = json.dumps([_VERSION, file.identity(), repr(file.hints), settings, sorted(skip)])
    folder = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    if is_intact(folder):
        os.utime(folder)
        advance(1)
        return CachedFile(folder, spec, part)

    chunks = check_units_and_axes(
        file.chunks(fields_to_read(spec), threads), file, spec, training=True
    )
    spec = spec_for(file, spec, threads)
    tiled = TiledCloud(spec, spec.tile_voxels * spec.voxel_size, margin=0)
    require_space(folder, file.count * _record(spec).itemsize, f"Preparing {file.name}", _REMEDY)
    require_scratch(tiled.scratch_bytes(file.count), f"Preparing {file.name}")
    with closing(tiled):
        for points in tiled.load(chunks, skip, pool, threads):
            advance(points / max(file.count, 1))
        tiled.require_fields(file.name)
        for _ in tiled.map_context(pool, threads):
            advance(0)
        with new_entry(folder) as draft:
            _store(tiled, draft, pool, threads, lambda: advance(0))
    return CachedFile(folder, spec, part)


def _store(
    tiled: TiledCloud, folder: Path, pool: Executor, threads: int, tick: Callable[[], None]
) -> None:
    size, record = CELL_VOXELS * tiled.spec.voxel_size, _record(tiled.spec)

    def by_cell(job: tuple[Square, int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        patch, origin = tiled.patch(*job)
        if tiled.spec.sensor in _DENSE_SENSORS:
            patch = _evened(patch, tiled.spec.voxel_size, job)
        xyz = patch.xyz + origin
        cells = group_by_square(xyz, size)
        records = np.empty(len(xyz), record)
        xyz[:, :2] -= np.floor(xyz[:, :2] / size) * size
        records["xyz"], records["code"] = xyz, patch.codes
        records["features"] = np.vstack([patch.fields, patch.heights.clip(-6e4, 6e4), patch.odds]).T
        if patch.objects is not None:
            records["object"] = patch.objects
        records = records.take(cells.order)
        cell = np.repeat(np.arange(len(cells.counts)), cells.counts)
        pairs, counts = np.unique(cell << 8 | records["code"], return_counts=True)
        runs = np.rec.fromarrays([*cells.squares.T, cells.starts, cells.counts], _RUN)
        tallies = np.rec.fromarrays([*cells.squares[pairs >> 8].T, pairs & 255, counts], _TALLY)
        return records, runs, tallies

    jobs = [(t, part, tiled.parts(t)) for t in tiled.tiles() for part in range(tiled.parts(t))]
    all_runs = [np.empty(0, _RUN)]
    all_tallies = [np.empty(0, _TALLY)]
    stored = 0
    with (
        (folder / "points.bin").open("wb") as stream,
        closing(map_ahead(pool, by_cell, jobs, 2 * threads)) as tiles,
    ):
        for records, runs, tallies in tiles:
            stream.write(records.view(np.uint8).data)
            runs["start"] += stored
            stored += len(records)
            all_runs.append(runs)
            all_tallies.append(tallies)
            tick()
        os.fsync(stream.fileno())
    np.save(folder / "runs.npy", np.sort(np.concatenate(all_runs), order=["x", "y", "start"]))
    np.save(folder / "voxel.npy", tiled.spec.voxel_size)
    np.save(folder / "tallies.npy", np.concatenate(all_tallies))


def _evened(patch: Patch, voxel_size: float, job: tuple[Square, int, int]) -> Patch:
    """Thin a tile's part to a few points in each voxel. Near a tripod there may be millions."""
    (x, y), part, parts = job
    voxels = voxelize(patch.xyz, voxel_size)
    draws = np.random.default_rng([abs(x), abs(y), part]).random(len(patch.xyz))
    kept = draws * voxels.moments[voxels.owner, 0] * parts < _POINTS_PER_VOXEL
    kept[0] = True
    return patch.pick(np.flatnonzero(kept))


# Preparing a dataset's samples: some before training starts, and the rest beside it.

_ROUNDS_AHEAD = 3


class _ClosedError(Exception):
    pass


def sample_of(dataset: Any, index: int, hints: ReadOptions) -> Part:
    """A dataset's sample as a `Part`, in whichever form the dataset gives it."""
    return as_part(dataset[index], hints, f"{type(dataset).__name__}[{index}]")


class CachePrefetcher:
    """Prepares a dataset's samples into the cache.

    `ready` grows in a seeded order, after any samples that the dataset lists as `essential`. Points
    whose code is in `skip` are left out.
    """

    def __init__(
        self, dataset: Any, hints: ReadOptions, spec: SegmentationSpec, skip: list[int], seed: int
    ) -> None:
        self.ready: list[CachedFile] = []
        self._dataset, self._hints, self._spec, self._skip = dataset, hints, spec, skip
        self._essential = list(getattr(dataset, "essential", ()))
        self._order = list(dict.fromkeys(self._essential + seeded_order(dataset, seed)))
        self._closed = False
        self._background: threading.Thread | None = None

    def prepare_until(self, enough: Callable[[], bool], ranks: Ranks) -> None:
        """Prepare samples until there are `enough`.

        Processes that share a cache each fill it with their own part of the next rounds.
        """
        size = ranks.local_size
        with ThreadPoolExecutor(ranks.threads) as pool, meter("Preparing", len(self._order)) as bar:
            for position, index in enumerate(self._order):
                if position >= max(len(self._essential), 1) and enough():
                    return
                if size > 1 and position % size == 0:
                    for ahead in self._order[position + ranks.local_rank :: size][:_ROUNDS_AHEAD]:
                        self._prepare(ahead, pool, ranks.threads, lambda _: bar.advance(0))
                self.ready.append(self._prepare(index, pool, ranks.threads, bar.advance))
                bar.reach(position + 1, "")

    def prepare_rest_in_background(self) -> None:
        if len(self.ready) < len(self._order):
            log.info(
                "Starting with %d of %d training files; the rest join as they are read.",
                len(self.ready),
                len(self._order),
            )
            self._background = threading.Thread(target=self._prepare_rest, daemon=True)
            self._background.start()

    def close(self) -> None:
        self._closed = True
        if self._background:
            self._background.join()
            if len(self.ready) < len(self._order):
                log.info("Training drew on %d of %d files.", len(self.ready), len(self._order))

    def _prepare(
        self, index: int, pool: ThreadPoolExecutor, threads: int, advance: Callable[[float], None]
    ) -> CachedFile:
        part = sample_of(self._dataset, index, self._hints)
        return prepare(part, self._spec, self._skip, pool, threads, advance)

    def _prepare_rest(self) -> None:
        with ThreadPoolExecutor(1) as pool, suppress(_ClosedError):
            for index in self._order[len(self.ready) :]:
                try:
                    self.ready.append(self._prepare(index, pool, 1, self._stop_if_closed))
                except PointmillError as error:
                    log.warning("Training goes on without a file. %s", error)

    def _stop_if_closed(self, fraction: float) -> None:
        if self._closed:
            raise _ClosedError
