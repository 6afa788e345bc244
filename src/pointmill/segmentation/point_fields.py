"""The fields of points that depend on the whole survey: heights, and objects seen from above.

They come from a stage of the engine, so from the terrain and the crowns that the products have.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays, Cache
from pointmill.collection.canopy import CROWN_PAD, canopy_model, canopy_needs
from pointmill.collection.codes import REAL, WITHHELD, Role, selecting
from pointmill.collection.executor import Executor
from pointmill.collection.run import Needs, run_stages
from pointmill.collection.survey import Survey
from pointmill.geometry.instances import CONNECTED, CROWN_CELL, find_crowns, find_objects
from pointmill.spill import Spill

if TYPE_CHECKING:
    from pointmill.collection.water.bodies import Water

_AT_ONCE = 2**23  # points that are put back in their file's order together


@dataclass(frozen=True)
class PointFields:
    """The stage that gives each point its height, and its piece of an object.

    A piece is named by its class and a cell. Pieces of one object share that name, or else a link.
    """

    heights: bool
    crowns: tuple[int, ...] = ()  # the codes of trees, which are split at their peaks
    connected: tuple[tuple[int, ...], ...] = ()  # those of each class whose objects just touch
    cell: float = 1.0  # within which they do
    withheld: bool = False  # whether such points get a height too

    @property
    def needs(self) -> Needs:
        canopy = (
            canopy_needs(CROWN_CELL, CROWN_PAD)
            if self.crowns
            else Needs(0, 0 if self.heights else None)
        )
        reach = max(canopy.points or 0, 2 * self.cell * bool(self.connected))
        return Needs(reach, canopy.terrain, ground_under_points=self.heights, tiles=True)

    def on_block(self, block: Block) -> Arrays:
        maps, names, links = [], [np.empty((0, 3), np.int64)], [np.empty((0, 4), np.int64)]
        for kind, (codes, cell, pad, peaks) in enumerate(self._objects(block)):
            first = block.extent(cell, pad)[0]
            own, pieces = np.unique(np.append(-1, peaks), return_inverse=True)
            pieces = np.where(
                peaks < 0, -1, pieces[1:].reshape(peaks.shape) - 1 + sum(map(len, names))
            )
            names.append(
                np.insert(np.transpose(np.unravel_index(own[1:], peaks.shape)) + first, 0, kind, 1)
            )
            maps.append((np.isin(np.arange(256), codes), cell, first, pieces))
            if codes is not self.crowns:  # the cells on both sides of the block's border
                on_border = np.pad(
                    np.zeros(np.subtract(peaks.shape, 4).clip(0), bool), 2, constant_values=True
                )
                cells = np.argwhere(on_border[: len(peaks), : peaks.shape[1]] & (peaks >= 0))
                links.append(
                    np.column_stack([np.full(len(cells), kind), cells + first, pieces[*cells.T]])
                )
        columns = defaultdict(list)
        for points, ground in block.own_points():
            fields = {"numbers": points.tags}
            if self.heights:
                ground[(points.flags & WITHHELD > 0) & (not self.withheld)] = np.nan
                fields["heights"] = (points.xyz[:, 2] - ground).astype(np.float32)
            for is_member, cell, first, pieces in maps:
                own = np.flatnonzero(is_member[points.codes] & (points.flags & 7 != Role.IGNORED))
                cells = (points.xyz[own, :2] // cell - first).astype(np.intp)
                fields.setdefault("pieces", np.full(len(ground), -1, np.int32))[own] = pieces[
                    *cells.T
                ]
            ranks, starts = np.unique(points.ranks[:: max(len(ground) - 1, 1)]), [0]
            ranks = np.arange(ranks[0], ranks[-1] + 1) if len(ranks) else ranks
            starts += np.searchsorted(points.ranks, ranks, "right").tolist()
            for rank, start, end in zip(ranks.tolist(), starts, starts[1:], strict=False):
                for name, values in fields.items() if end > start else ():
                    columns[f"{name} of {rank}"].append(values[start:end])
        found = {name: np.concatenate(parts) for name, parts in columns.items()}
        spans = [
            (int(name.split()[-1]), own.min(), own.max())
            for name, own in found.items()
            if "numbers" in name
        ]
        found |= {"spans": np.array(spans, np.int64).reshape(-1, 3)}
        return found | {"names": np.concatenate(names), "links": np.concatenate(links)}

    def _objects(self, block: Block) -> Iterator[tuple[Sequence[int], float, int, np.ndarray]]:
        """For each class: its codes, and the cell, the padding and the peaks of a raster."""
        for codes in self.connected:
            top = block.rasterize(self.cell, 1, selecting(*REAL), codes=codes).top
            yield (
                codes,
                self.cell,
                1,
                find_objects(np.where(np.isnan(top), np.nan, 0), self.cell, CONNECTED),
            )
        if self.crowns:
            canopy, _ = canopy_model(block, CROWN_CELL, CROWN_PAD)
            yield self.crowns, CROWN_CELL, CROWN_PAD, find_crowns(np.nan_to_num(canopy))


@dataclass(frozen=True)
class FileFields:
    """Where the heights and the objects of one file's points are, block by block."""

    cache: Cache
    rank: int
    # For each block: its key, the first and the last point, and the number of each piece's object.
    blocks: Sequence[tuple[str, int, int, np.ndarray]]

    def in_order(self, count: int, heights: Spill, objects: Spill) -> None:
        """Fill the spills with a value for each of the file's points, or else NaN or 0."""
        names = [f"{name} of {self.rank}" for name in ("numbers", "heights", "pieces")]
        for start in range(0, count, _AT_ONCE):
            size = min(_AT_ONCE, count - start)
            above, numbers = np.full(size, np.nan, np.float32), np.zeros(size, np.uint32)
            for key, first, last, of_piece in self.blocks:
                if first < start + size and last >= start:
                    part = self.cache.get(key, *names)
                    places = part[names[0]].astype(np.intp) - start
                    own = (places >= 0) & (places < size) if size < count else slice(None)
                    if names[1] in part:
                        above[places[own]] = part[names[1]][own]
                    if names[2] in part:
                        numbers[places[own]] = of_piece[part[names[2]][own]]
            heights.append(above)
            objects.append(numbers)


def find_point_fields(
    survey: Survey,
    stage: PointFields,
    executor: Executor,
    share: float,
    later: Sequence[Needs],
    water: "Water | None",
) -> Mapping[Path, FileFields]:
    """Run the stage, and number the objects of the whole survey from 1."""
    [parts] = run_stages(survey, [stage], executor, share, later, water).parts
    found = list(parts.each("names", "links", "spans"))
    starts = np.cumsum([0, *(len(part["names"]) for part in found)])
    names = np.concatenate([np.empty((0, 3), np.int64), *(part["names"] for part in found)])
    links = [part["links"] + [0, 0, 0, start] for part, start in zip(found, starts, strict=False)]
    numbers = _numbered(names, np.concatenate([np.empty((0, 4), np.int64), *links]))
    blocks = defaultdict(list)
    for key, part, start, end in zip(parts.keys.values(), found, starts, starts[1:], strict=False):
        for rank, first, last in part["spans"].tolist():
            blocks[rank].append((key, first, last, np.append(numbers[start:end], np.uint32(0))))
    return {path: FileFields(survey.cache, n, blocks[n]) for n, path in enumerate(survey.paths)}


def _numbered(names: np.ndarray, links: np.ndarray) -> np.ndarray:
    """The object of each piece. Pieces are joined by an equal name, or a link to the same cell."""
    roots = np.unique(names, axis=0, return_inverse=True)[1].ravel()
    cells, pieces = np.unique(links[:, :3], axis=0, return_inverse=True)[1].ravel(), links[:, 3]
    while True:
        least = np.full(len(links), len(names))
        np.minimum.at(least, cells, roots[pieces])
        if (least[cells] == roots[pieces]).all():
            return np.asarray(np.unique(roots, return_inverse=True)[1] + 1, np.uint32)
        lower = np.arange(len(names))
        np.minimum.at(lower, roots[pieces], least[cells])
        roots = lower[roots]
