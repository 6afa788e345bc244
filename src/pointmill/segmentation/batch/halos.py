"""Adjacent files lend each other context, so that a file border does not show in the result."""

import pickle
import shutil
import tempfile
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pointmill.cloud import FARTHEST, PointCloud
from pointmill.errors import PointmillError, explaining_os_errors
from pointmill.formats.source import Source
from pointmill.geometry.context import context_reach
from pointmill.geometry.raster import BLOCK, Blocks, Raster, rasterize
from pointmill.geometry.rectangles import touching_pairs, within
from pointmill.progress import meter
from pointmill.segmentation.assumptions import vetted
from pointmill.segmentation.batch.flight_lines import FlightLog
from pointmill.segmentation.inference import Advance, TiledInference
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.tiling import Halo, fields_to_read, pack
from pointmill.spill import SCRATCH_REMEDY
from pointmill.threads import map_in_waves

_MOST_OVERLAP = 0.3  # of the smaller file; more means another scan of the same place


@dataclass(frozen=True)
class Place:
    """A file, its 2 x 2 bounds in plan, and the files of its batch that are context for it.

    `neighbours` lie next to it. `lines` overlap it, and are other flight lines of its survey.
    """

    file: Source
    box: np.ndarray
    neighbours: dict[Path, np.ndarray] = field(default_factory=dict)
    lines: list[Source] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.file.path


def find_places(
    files: Sequence[Source], spec: SegmentationSpec, threads: int = 1
) -> dict[Path, Place]:
    """By the headers' bounds. Where those are wrong, a file only goes without the help."""
    places = {file.path: Place(file, file.claimed_bounds[:, :2]) for file in files}
    located = [p for p in places.values() if p.file.count and (np.abs(p.box) < FARTHEST).all()]
    located = [place for place in located if (place.box[1] > place.box[0]).all()]
    boxes = np.array([place.box for place in located]).reshape(-1, 2, 2)
    areas = np.ptp(boxes, axis=1).prod(axis=1)
    flights, reach = FlightLog(threads), np.array([[-0.5], [0.5]]) * spec.widest_margin
    with meter("Finding neighbours", len(located)) as bar:
        for index, others in touching_pairs(boxes + reach):
            place, (low, high) = located[index], boxes[index]
            sides = np.minimum(boxes[others, 1], high) - np.maximum(boxes[others, 0], low)
            shares = sides.clip(min=0).prod(axis=1) / np.minimum(areas[others], areas[index])
            overlapping = (sides.min(axis=1) > spec.margin) & (spec.sensor == "aerial")
            for other, share, overlaps in zip(others, shares, overlapping, strict=True):
                partner = located[other]
                if overlaps and flights.complementary(place.file, partner.file):
                    place.lines.append(partner.file)
                    partner.lines.append(place.file)
                elif share < _MOST_OVERLAP:
                    place.neighbours[partner.path] = partner.box
                    partner.neighbours[place.path] = place.box
            bar.advance(1)
    for place in located:  # a line and its copy count once
        place.lines[:] = {flights.flight(line): line for line in place.lines}.values()
    return places


def read_halos(classifier: TiledInference, place: Place, advance: Advance) -> dict[Path, Halo]:
    """Read a file for what each neighbour needs of it. One that cannot be read lends nothing."""
    spec, layout, threads = classifier.spec, classifier.layout, classifier.threads
    boxes = list(place.neighbours.values())

    def pick(cloud: PointCloud) -> tuple[Blocks, list[tuple[np.ndarray, np.ndarray]]]:
        packed = pack(cloud, layout, classifier.kept.hidden)
        xyz, values = packed.xyz, packed.values
        rims = [within(xyz, box, spec.widest_margin) & ~within(xyz, box, -1e-3) for box in boxes]
        blocks = rasterize(xyz, layout.brightness(values), spec.context_cell)
        return blocks, [(xyz[rim], values[rim]) for rim in rims]

    raster, picked = Raster(spec.context_cell), []
    try:
        chunks = vetted(place.file.chunks(fields_to_read(spec), threads), place.file, spec)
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
        near = within((blocks.squares + 0.5) * side, box, reach)
        xyz, values = map(np.concatenate, zip(*rim, strict=True))
        loans[path] = Halo(xyz, values, Blocks(blocks.squares[near], blocks.cells[near]))
    return loans


class HaloCache:
    """Loans on one machine. A file is read when first asked, and its loans wait on disk."""

    def __init__(
        self, classifier: TiledInference, places: dict[Path, Place], borrowers: Iterable[Path]
    ) -> None:
        self._classifier, self._places = classifier, places
        self._waiting = Counter(n for path in borrowers for n in places[path].neighbours)
        self._locks: dict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._stored: dict[Path, Path] = {}
        self._folder: Path | None = None
        if self._waiting:
            self._folder = Path(tempfile.mkdtemp(prefix="pointmill-"))
        self.close = weakref.finalize(self, _remove, self._folder)

    def loans(self, borrower: Path | None, advance: Advance) -> Iterator[Halo]:
        if borrower is None:  # a cloud in memory
            return
        for neighbour in self._places[borrower].neighbours:
            with self._locks[neighbour]:
                loan = self._load(neighbour, advance).get(borrower)
            if loan is not None:
                yield loan

    def _load(self, lender: Path, advance: Advance) -> dict[Path, Halo]:
        self._waiting[lender] -= 1
        if lender in self._stored:
            loans = pickle.loads(self._stored[lender].read_bytes())  # from our private folder
            if self._waiting[lender] <= 0:
                self._stored.pop(lender).unlink()
            return loans
        loans = read_halos(self._classifier, self._places[lender], advance)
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
