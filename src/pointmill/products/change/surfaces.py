"""The terrain of each date, and windows in which the two lie on one grid."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import ndimage

from pointmill.collection.block import Block, grown
from pointmill.collection.cache import Arrays, cache_key
from pointmill.collection.codes import Role, selecting
from pointmill.collection.run import Needs, Parts
from pointmill.geometry.grids import trimmed

_FARTHEST = 8  # cells, up to which the distance to a ground point is measured
_SEEN = 2.5  # cells to a ground point; beyond them the terrain is a guess


@dataclass(frozen=True)
class Surface:
    """The stage that gives a date's terrain, its water, and each cell's distance to ground."""

    cell: float

    @property
    def needs(self) -> Needs:
        return Needs(_FARTHEST * self.cell, 0, cell=self.cell, finest=self.cell, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        z, centres = block.terrain(self.cell), block.centres(self.cell).reshape(-1, 2)
        is_empty = block.rasterize(self.cell, _FARTHEST, selecting(Role.TERRAIN)).count == 0
        away = ndimage.distance_transform_edt(is_empty) if not is_empty.all() else is_empty * 99.0
        is_wet = block.water.covers(centres) if block.water else np.zeros(z.size, bool)
        gap = trimmed(away, _FARTHEST).clip(max=_FARTHEST).astype(np.float16)
        return {"z": z, "gap": gap, "wet": is_wet.reshape(z.shape)}


@dataclass(frozen=True)
class Window:
    """Both dates in the same cells, with the shift taken out of the later."""

    before: np.ndarray
    after: np.ndarray
    gaps: np.ndarray  # 2 x X x Y: the cells to a ground point, at each date
    wet: np.ndarray  # likewise

    @cached_property
    def difference(self) -> np.ndarray:
        """NaN where water hides the ground. It counts only as the height that ground is under."""
        change = self.after - self.before
        is_hidden = self.wet[0] & (change < 0) | self.wet[1] & (change > 0) | self.wet.all(axis=0)
        is_hidden |= self.wet.any(axis=0) & (self.gap > _SEEN)
        return np.where(is_hidden, np.float32(np.nan), change)

    @cached_property
    def gap(self) -> np.ndarray:
        """The cells to a ground point at the date that has fewer. Water is as good as ground."""
        return np.asarray(np.where(self.wet, 0, self.gaps).max(axis=0))

    @cached_property
    def roughness(self) -> np.ndarray:
        """How much the smoother of the two surfaces bends around each cell, in metres."""
        bends = (np.abs(np.nan_to_num(ndimage.laplace(z))) for z in (self.before, self.after))
        return np.asarray(np.minimum(*(ndimage.uniform_filter(own, 7) for own in bends)))


@dataclass(frozen=True)
class Dates:
    """The surfaces of both dates. Its `repr` stands for them."""

    before: Parts = field(repr=False)
    after: Parts = field(repr=False)
    cell: float
    digest: str

    @classmethod
    def of(cls, before: Parts, after: Parts, cell: float) -> "Dates":
        return cls(before, after, cell, cache_key(before.keys, after.keys))

    def window(self, extent: np.ndarray, shift: np.ndarray) -> Window:
        """These cells of the earlier date, with what lies `shift` further on at the later."""
        whole, part = np.divmod(shift[:2] / self.cell, 1)
        moved, nearest = extent + whole.astype(np.int64), part.round().astype(np.int64)
        z = self.after.window("z", grown(moved, 1).astype(np.int64), self.cell)[1:, 1:]
        for axis, weight in enumerate(part.astype(np.float32)):
            here, beyond = (np.delete(z, end, axis) for end in (-1, 0))
            z = here + weight * (beyond - here) if weight else here
        gaps, wet = (
            np.array(
                [
                    self.before.window(name, extent, self.cell),
                    self.after.window(name, moved + nearest, self.cell),
                ]
            )
            for name in ("gap", "wet")
        )
        before = self.before.window("z", extent, self.cell)
        return Window(before, z - np.float32(shift[2]), np.nan_to_num(gaps), wet > 0)
