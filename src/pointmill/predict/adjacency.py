"""Adjacent files lend each other context, so that a file border does not show in the result."""

import pickle
import shutil
import tempfile
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import PointmillError, explaining_os_errors
from pointmill.formats.source import Source
from pointmill.geometry.context import context_reach
from pointmill.geometry.raster import BLOCK, Blocks, Raster, rasterize
from pointmill.predict.classifier import Advance, Labeller
from pointmill.storage import SCRATCH_REMEDY
from pointmill.tasks.segmentation.spec import SegmentationSpec
from pointmill.tasks.segmentation.survey import Loan, fields_to_read, pack
from pointmill.threads import map_in_waves

_MOST_OVERLAP = 0.3  # of the smaller file; more means another scan of the same place


@dataclass(frozen=True)
class Place:
    """A file, its 2 x 2 bounds in plan, and the files of its batch that lie next to it."""

    file: Source
    box: np.ndarray
    neighbours: dict[Path, np.ndarray]

    @property
    def path(self) -> Path:
        return self.file.path


def find_places(files: Sequence[Source], spec: SegmentationSpec) -> dict[Path, Place]:
    """By the headers' bounds. Where those are wrong, a file only goes without the help."""
    boxes = np.array([file.claimed_bounds[:, :2] for file in files]).reshape(-1, 2, 2)
    with np.errstate(all="ignore"):
        areas = (boxes[:, 1] - boxes[:, 0]).prod(axis=1) * [file.count > 0 for file in files]
        places = {}
        for file, box, area in zip(files, boxes, areas, strict=True):
            shared = np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])
            apart = shared.clip(min=0).prod(axis=1) < _MOST_OVERLAP * np.minimum(areas, area)
            near = np.flatnonzero(apart & (shared > -spec.widest_margin).all(axis=1)).tolist()
            places[file.path] = Place(file, box, {files[i].path: boxes[i] for i in near})
    return places


def lend(classifier: Labeller, place: Place, advance: Advance) -> dict[Path, Loan]:
    """Read a file for what each neighbour needs of it. One that cannot be read lends nothing."""
    spec, layout, threads = classifier.spec, classifier.layout, classifier.threads
    boxes = list(place.neighbours.values())

    def pick(cloud: PointCloud) -> tuple[Blocks, list[tuple[np.ndarray, np.ndarray]]]:
        packed = pack(cloud, layout, classifier.options.keep)
        xyz, values = packed.xyz, packed.values
        rims = [_within(xyz, box, spec.widest_margin) & ~_within(xyz, box, -1e-3) for box in boxes]
        blocks = rasterize(xyz, layout.brightness(values), spec.context_cell)
        return blocks, [(xyz[rim], values[rim]) for rim in rims]

    raster, picked = Raster(spec.context_cell), []
    try:
        chunks = place.file.chunks(fields_to_read(spec), threads)
        for blocks, rims in map_in_waves(classifier.pool, pick, chunks, threads):
            raster.merge(blocks)
            picked.append(rims)
            advance(0)
    except PointmillError:  # reported when the file's own turn comes
        return {}

    blocks, side = raster.blocks(), BLOCK * spec.context_cell
    reach = context_reach(spec.context_cell, spec.context_windows, spec.step_reach)
    reach += spec.widest_margin + side / 2
    loans = {}
    for (path, box), rim in zip(place.neighbours.items(), zip(*picked, strict=True), strict=True):
        near = _within((blocks.squares + 0.5) * side, box, reach)
        xyz, values = map(np.concatenate, zip(*rim, strict=True))
        loans[path] = Loan(xyz, values, Blocks(blocks.squares[near], blocks.cells[near]))
    return loans


def _within(points: np.ndarray, box: np.ndarray, reach: float) -> np.ndarray:
    x, y = points[:, 0], points[:, 1]
    (left, front), (right, back) = box[0] - reach, box[1] + reach
    return (x >= left) & (x <= right) & (y >= front) & (y <= back)


class Lender:
    """Loans on one machine. A file is read when first asked, and its loans wait on disk."""

    def __init__(
        self, classifier: Labeller, places: dict[Path, Place], borrowers: Iterable[Path]
    ) -> None:
        self._classifier, self._places = classifier, places
        self._waiting = Counter(n for path in borrowers for n in places[path].neighbours)
        self._locks: dict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._stored: dict[Path, Path] = {}
        self._folder: Path | None = None
        if self._waiting:
            self._folder = Path(tempfile.mkdtemp(prefix="pointmill-"))
        self.close = weakref.finalize(self, _remove, self._folder)

    def loans(self, borrower: Path | None, advance: Advance) -> Iterator[Loan]:
        if borrower is None:  # a cloud in memory
            return
        for neighbour in self._places[borrower].neighbours:
            with self._locks[neighbour]:
                loan = self._load(neighbour, advance).get(borrower)
            if loan is not None:
                yield loan

    def _load(self, lender: Path, advance: Advance) -> dict[Path, Loan]:
        self._waiting[lender] -= 1
        if lender in self._stored:
            loans = pickle.loads(self._stored[lender].read_bytes())  # from our private folder
            if self._waiting[lender] <= 0:
                self._stored.pop(lender).unlink()
            return loans
        loans = lend(self._classifier, self._places[lender], advance)
        if self._waiting[lender] > 0 and self._folder is not None:
            with (
                explaining_os_errors(self._folder, "hold scratch data", SCRATCH_REMEDY),
                tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as stream,
            ):
                pickle.dump(loans, stream)
            self._stored[lender] = Path(stream.name)
        return loans


def _remove(folder: Path | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
