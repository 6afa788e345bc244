"""The summaries of files that lie in one frame, as one index of where their points are."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from pointmill.collection.cache import Cache
from pointmill.collection.executor import Executor, Task
from pointmill.collection.points import Tile, squares_of
from pointmill.collection.summary import (
    CELLS,
    OCCUPIED,
    POINTS,
    SQUARE,
    Content,
    Summary,
    summarise,
)
from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.geometry.squares import Square

PAGE = 8  # squares along a page of the index, which is also the largest block

# Makes the summaries of some files, with their points, and advances the meter by so much.
Reader = Callable[[list[Path], float], Mapping[Path, Summary]]


def read_summaries(
    files: Mapping[Path, Source],
    content: Content,
    executor: Executor,
    cache: Cache,
    fail: Callable[[Path, PointmillError], None],
    paths: list[Path],
    share: float,
) -> dict[Path, Summary]:
    """Read those of the files that `paths` names. Given the rest, this is a `Reader`."""
    tasks = [
        Task(
            p,
            partial(summarise, content, files[p], cache),
            files[p].count,
            files[p].reader.fetches(),
        )
        for p in paths
    ]
    summaries = {}
    for path, result in executor.map(tasks, share):
        if isinstance(result, PointmillError):
            fail(path, result)
        else:
            summaries[path] = result
    return summaries


class Survey:
    """Files that make one surface. `read` brings back the points of those that lack them."""

    def __init__(
        self, summaries: Mapping[Path, Summary], cache: Cache, read: Reader = lambda *_: {}
    ) -> None:
        self.summaries = {path: summaries[path] for path in sorted(summaries, key=_in_order)}
        self.paths, self.cache, self._read = list(self.summaries), cache, read
        self.tiles = [Tile(n, s.key, s.bounds) for n, s in enumerate(self.summaries.values())]
        self._pages: dict[Square, np.ndarray] = defaultdict(lambda: np.zeros((PAGE, PAGE, 5), "u8"))
        self._ranks: dict[Square, list[int]] = defaultdict(list)  # of the tiles on each page
        for rank, summary in enumerate(self.summaries.values()):
            homes, places = np.divmod(summary.squares, PAGE)
            pages, owner = np.unique(homes @ [1, 1j], return_inverse=True)
            for number, page in enumerate(pages.tolist()):
                home, own = (int(page.real), int(page.imag)), owner == number
                before, rows = self._pages[home][*places[own].T], summary.table[own]
                self._pages[home][*places[own].T] = np.column_stack(
                    [
                        before[:, :OCCUPIED] + rows[:, :OCCUPIED],
                        before[:, OCCUPIED] | rows[:, OCCUPIED],
                    ]
                )
                self._ranks[home].append(rank)

    @cached_property
    def roles(self) -> np.ndarray:
        """The points of each role."""
        return np.sum([np.zeros(8, np.int64), *(s.roles for s in self.summaries.values())], axis=0)

    @cached_property
    def bounds(self) -> np.ndarray:
        ends = np.array([tile.bounds for tile in self.tiles])
        return np.array([ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)])

    @cached_property
    def density(self) -> float:
        """The points per m² where there are any, in a typical square."""
        table = np.array(list(self._pages.values()), "u8").reshape(-1, 5)
        table = table[table[:, POINTS] > 0]
        area = np.bitwise_count(table[:, OCCUPIED]) * (SQUARE / CELLS) ** 2
        return float(np.median(table[:, POINTS] / area)) if len(table) else 1.0

    def squares(self) -> np.ndarray:
        """The N x 2 squares that hold points."""
        own = [np.empty((0, 2), np.int64), *(s.squares for s in self.summaries.values())]
        return np.unique(np.concatenate(own), axis=0)

    def fullest(self, size: float) -> int:
        """The most points in any block of this size, from `SQUARE` to that of a page."""
        side = round(size / SQUARE)
        counts = np.reshape(
            [p[..., POINTS] for p in self._pages.values()], (-1, side, PAGE // side, side)
        )
        return int(counts.sum(axis=(1, 3)).max(initial=0))

    def index(self, box: np.ndarray) -> np.ndarray:
        """The X x Y x 5 index of the squares that a box reaches."""
        first, last = squares_of(box)
        low, high = first // PAGE, last // PAGE
        table = np.zeros((*(high - low + 1) * PAGE, 5), np.uint64)
        for page in self._pages_of(box):
            x, y = (page - low) * PAGE
            table[x : x + PAGE, y : y + PAGE] = self._pages[page]
        (left, front), (right, back) = first - low * PAGE, last - low * PAGE + 1
        return table[left:right, front:back]

    def has_points_at(self, xy: np.ndarray) -> bool:
        """Whether any lie in the cell of 4 m that holds a place."""
        x, y = (xy % SQUARE * CELLS // SQUARE).astype(int).tolist()
        occupied = int(self.index(np.array([xy, xy + 1e-6]))[0, 0, OCCUPIED])
        return bool(occupied >> x * CELLS + y & 1)

    def tiles_in(self, box: np.ndarray) -> list[Tile]:
        """The tiles that have points in the squares that a box reaches."""
        first, last = squares_of(box)
        ranks = sorted({rank for page in self._pages_of(box) for rank in self._ranks[page]})
        squares = (self.summaries[self.paths[rank]].squares for rank in ranks)
        reaches = (((own >= first) & (own <= last)).all(axis=1).any() for own in squares)
        return [self.tiles[rank] for rank, does in zip(ranks, reaches, strict=True) if does]

    def load_points(self, tiles: Iterable[Tile], share: float = 0) -> None:
        """Read again the files among these whose points an earlier run has deleted."""
        paths = [self.paths[rank] for rank in sorted({tile.rank for tile in tiles})]
        lacking = [path for path in paths if not self.summaries[path].has_points(self.cache)]
        if lost := set(lacking) - self._read(lacking, share).keys():
            raise PointmillError(f"{min(lost)}: it can no longer be read. Run again.")

    def _pages_of(self, box: np.ndarray) -> list[Square]:
        (left, front), (right, back) = (squares_of(box) // PAGE).tolist()
        pages = product(range(left, right + 1), range(front, back + 1))
        return [(x, y) for x, y in pages if (x, y) in self._pages]


def _in_order(path: Path) -> tuple[str, str]:
    return path.name, path.absolute().as_posix()
