"""How far the terrain of the predicted ground is from that of the reference."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from pointmill.cloud import NOISE_CODES, PointCloud
from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays, Cache
from pointmill.collection.codes import Codes, Role
from pointmill.collection.executor import Executor
from pointmill.collection.run import Needs, run_stages
from pointmill.collection.summary import Content, SummaryWriter
from pointmill.collection.survey import Survey
from pointmill.config.classes import GROUND
from pointmill.segmentation.metrics import TerrainError
from pointmill.spill import Spill

_LEFT_OUT = (*NOISE_CODES, 9, 12)  # with water and overlap, which say nothing about the ground
_BINS = np.geomspace(1e-4, 1e4, 4000)  # metres; each is half a percent wide
_CHUNK = 1_000_000  # points
_CONTENT = Content(Codes(terrain=(1,), follows_las=False), only_terrain=True)


class _Heights:
    """The stage that gives the terrain in each square metre, and the nearest ground beyond it."""

    needs = Needs(terrain=0, fills_gaps=True, with_strays=True)

    def on_block(self, block: Block) -> Arrays:
        within, beyond = (block.terrain(1.0, with_nearest=own) for own in (False, True))
        return {"within": within, "beyond": beyond, "first": block.extent(1.0)[0]}


class TerrainComparison:
    """Compares two terrains, taking a file's points piece by piece.

    They are made as for the products, but from all the ground, since a stray in it is an error.
    The arguments are the codes of ground on each side.
    """

    def __init__(self, reference: Collection[int], predicted: Collection[int]) -> None:
        self._codes = list(reference), list(predicted)
        is_las = GROUND in reference
        self._left_out = [code for code in _LEFT_OUT if is_las and code not in reference]
        self._xyz, self._is_ground = Spill(np.float64, 3), Spill(np.uint8, 2)
        self._corner = np.full(2, np.inf)  # of the reference's ground, where the grid starts
        self._end = np.full(2, -np.inf)  # likewise. On that edge, the triangles are slivers.
        self._sum_of_heights = 0.0  # of the predicted ground

    def add(self, xyz: np.ndarray, reference: np.ndarray, predicted: np.ndarray) -> None:
        is_true = np.isin(reference, self._codes[0])
        is_found = np.isin(predicted, self._codes[1]) & ~np.isin(reference, self._left_out)
        self._xyz.append(xyz)
        self._is_ground.append(np.column_stack([is_true, is_found]))
        self._corner = np.minimum(self._corner, xyz[is_true, :2].min(axis=0, initial=np.inf))
        self._end = np.maximum(self._end, xyz[is_true, :2].max(axis=0, initial=-np.inf))
        self._sum_of_heights += float(xyz[is_found, 2].sum())

    def error(self, threads: int) -> TerrainError | None:
        """The terrain error, or None unless both sides have ground."""
        squared, counts = 0.0, np.zeros(len(_BINS), np.int64)
        for errors in (np.abs(cells[:, 3]) for cells in self.cells(threads)):
            squared += float(errors @ errors)
            counts += np.bincount(np.searchsorted(_BINS[:-1], errors), minlength=len(_BINS))
        if not (total := counts.sum()):
            return None
        p95 = _BINS[np.searchsorted(counts.cumsum(), 0.95 * total)] if squared else 0.0
        return TerrainError(float(np.sqrt(squared / total)), float(p95))

    def cells(self, threads: int, most: float = np.inf) -> Iterator[np.ndarray]:
        """About `most` cells, by block: x, y, the reference's height and the other's over it."""
        if np.isinf(self._corner).any():
            return
        with tempfile.TemporaryDirectory(prefix="pointmill-") as folder:
            surveys = [self._survey(side, Cache(Path(folder, str(side)))) for side in range(2)]
            if not (found_points := surveys[1].roles[Role.TERRAIN]):
                return
            usual, rng = self._sum_of_heights / found_points, np.random.default_rng(0)
            share = most / surveys[0].summaries[Path()].area
            sides = [run_stages(own, [_Heights()], Executor(None, threads)) for own in surveys]
            for true, found in zip(*(side.parts[0] for side in sides), strict=True):
                own = np.argwhere(~np.isnan(true["within"]))
                own = own[(own + true["first"] + self._corner < self._end).all(axis=1)]
                own = own[rng.random(len(own)) < share]
                z = true["within"][*own.T].astype(float)
                # Ground that was missed must count as an error, even with none in reach.
                errors = np.nan_to_num(found["beyond"][*own.T], nan=usual) - z
                yield np.column_stack([own + true["first"] + self._corner, z, errors])

    def close(self) -> None:
        self._xyz.close()
        self._is_ground.close()

    def _survey(self, side: int, cache: Cache) -> Survey:
        with ExitStack() as stack:
            writer, shift = SummaryWriter(_CONTENT, cache, stack), [*self._corner - 0.5, 0]
            for start in range(0, len(self._xyz), _CHUNK):
                run = start, min(_CHUNK, len(self._xyz) - start)
                codes = self._is_ground.read(*run)[:, side]
                writer.add(PointCloud(self._xyz.read(*run) - shift, {"classification": codes}))
            return Survey({Path(): writer.finish("all")}, cache)
