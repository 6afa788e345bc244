"""Single trees: the top, the height and the crown of each."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import shapely

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.canopy import CROWN_PAD, canopy_model, canopy_needs, ground_model
from pointmill.collection.codes import Role
from pointmill.collection.run import Needs, Parts
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from pointmill.geometry.grids import outer_rings
from pointmill.geometry.instances import CROWN_CELL, find_crowns
from pointmill.geometry.neighbours import nearest_points
from pointmill.geometry.shapes import packed, scaled, unpacked
from pointmill.products import vectors
from pointmill.products.product import Made, Product, option
from pointmill.products.run import ProductRun
from pointmill.progress import counted

_CROWN_BASE = 0.4  # of the tree's height; lower cells are undergrowth
_SUMMIT = 0.85  # likewise; the middle of what is higher is steadier than the highest cell
_FEWEST_CELLS = 4
# A crown reaches this far from its top: metres and a share of its height, or else a share of the
# mean distance to the three nearest trees that have at least a share of its height.
_RADIUS, _RADIUS_OF_HEIGHT, _RADIUS_OF_ROOM, _RIVAL = 2.25, 0.06, 0.6, 0.6
_BATCH = 100_000  # trees; GDAL indexes a layer's first batch much faster than later ones
_TOLERANCE = 0.8  # cells, between a crown's outline and its cells


class Trees(Product):
    """Write the top and the crown of each tree."""

    min_height: float = option(3.0, "METRES", "The lowest tree.", ge=0)

    @property
    def roles(self) -> set[Role]:
        return {Role.TERRAIN, Role.VEGETATION}

    @property
    def needs(self) -> Needs:
        return canopy_needs(CROWN_CELL, CROWN_PAD)

    def claim(self, run: ProductRun, out: Path) -> LayerOutput:
        return run.claim_layers(out, "tops", "crowns")

    def on_block(self, block: Block) -> Arrays:
        """The trees whose highest cell lies in the block, with their whole crowns."""
        canopy, tags = canopy_model(block, CROWN_CELL, CROWN_PAD)
        canopy, first = np.nan_to_num(canopy), block.extent(CROWN_CELL, CROWN_PAD)[0]
        peaks = find_crowns(canopy)
        heights = np.zeros(canopy.size + 1, np.float32)  # by peak; the last is for no crown
        np.maximum.at(heights, peaks.ravel(), canopy.ravel())
        is_ours = np.pad(np.ones(np.subtract(canopy.shape, 2 * CROWN_PAD), bool), CROWN_PAD)
        is_ours = np.append(is_ours, False) & (heights >= self.min_height)
        in_crown = is_ours[peaks] & (canopy >= _CROWN_BASE * heights[peaks])
        heights[-1], summits = 0, np.zeros((len(heights), 2))
        every = np.flatnonzero(heights)
        summits[every] = _summits(canopy - _SUMMIT * heights[peaks], peaks, every)
        radii = np.zeros(len(heights))
        radii[every] = _radii(summits[every] * CROWN_CELL, heights[every]) / CROWN_CELL
        x, y = np.nonzero(in_crown)
        own = peaks[x, y]
        in_crown[x, y] = (x - summits[own, 0]) ** 2 + (y - summits[own, 1]) ** 2 <= radii[own] ** 2
        corners, rings, numbers = outer_rings((peaks + 1) * in_crown)
        patches = _polygons(corners + first, rings)
        areas = shapely.area(patches)
        order = np.lexsort([-areas, numbers])
        largest = order[np.unique(numbers[order], return_index=True)[1]]
        largest = largest[areas[largest] >= _FEWEST_CELLS]
        own = numbers[largest] - 1
        xy = summits[own] + first + 0.5
        crowns = _simplified(patches[largest])
        astray = ~shapely.contains_xy(crowns, *xy.T)  # as in a crown that curls round another
        xy[astray] = shapely.get_coordinates(shapely.point_on_surface(crowns[astray]))
        ground = ground_model(block, CROWN_CELL, CROWN_PAD).ravel()[own] if len(own) else own
        return {
            **packed(crowns),
            "tops": np.column_stack([xy * CROWN_CELL, heights[own], ground]),
            "peaks": np.transpose(np.unravel_index(own, canopy.shape)) + first,
            "tags": vectors.commonest_tags(peaks[in_crown], tags[in_crown], canopy.size)[own],
        }

    def write(self, run: ProductRun, claimed: LayerOutput, parts: Parts) -> Made:
        """Write them from west to east, some columns of blocks at a time."""
        frame, found = run.frame, list(parts.each("peaks", "tags"))
        inside = [run.region.holds_metres(part["tops"][:, :2]) for part in parts.each("tops")]
        peaks, tags = (np.concatenate([part[name] for part in found]) for name in ("peaks", "tags"))
        chosen = np.concatenate(inside)
        ids = vectors.ids_of(tags[chosen][np.lexsort(peaks[chosen].T[::-1])])

        def layers() -> Iterator[Features]:
            done, batch_of = 0, dict[int, int]()
            before = np.cumsum([0, *(len(p["tags"]) for p in found)])
            for (column, _), count in zip(parts.keys, before, strict=False):
                batch_of.setdefault(column, count // _BATCH)
            for _, batch in groupby(
                zip(parts.keys, parts, inside, strict=True), lambda item: batch_of[item[0][0]]
            ):
                _, own, kept = zip(*batch, strict=True)
                order = np.lexsort(np.concatenate([part["peaks"] for part in own]).T[::-1])
                order = order[np.concatenate(kept)[order]]
                x, y, heights, ground = np.concatenate([part["tops"] for part in own])[order].T
                crowns = np.concatenate([unpacked(part) for part in own])[order]
                crowns = scaled(crowns, CROWN_CELL / frame.metres_per_unit)
                fields = {
                    "id": ids[done : (done := done + len(order))],
                    "height": (heights / frame.metres_per_height_unit).round(2),
                    "crown_area": shapely.area(crowns).round(2),
                    "ground_z": (ground / frame.metres_per_height_unit).round(2),
                }
                tops = shapely.points(x / frame.metres_per_unit, y / frame.metres_per_unit)
                summits = fields["ground_z"] + fields["height"]
                yield (named := run.with_tiles(Features("tops", "Point", tops, fields, summits)))
                yield Features("crowns", "Polygon", crowns, named.fields, fields["ground_z"])

        claimed.write(layers(), frame.wkt)
        return Made(claimed.paths, {"trees": len(ids)}, f"Found {counted(len(ids), 'tree')}.")


def _radii(tops: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The widest that each crown may be. In a closed stand, the rest is of trees with no peak."""
    if not len(tops):
        return np.empty(0)
    places = np.pad(tops, [(0, 0), (0, 1)]).astype(np.float32)
    near = nearest_points(places, places, 9)[:, 1:]
    away = np.linalg.norm(tops[near] - tops[:, None], axis=2)
    is_rival = (heights[near] >= _RIVAL * heights[:, None]) & (away > 0)
    room = np.sort(np.where(is_rival, away, np.inf))[:, :3].clip(max=CROWN_PAD * CROWN_CELL).mean(1)
    return np.asarray(np.maximum(_RADIUS + _RADIUS_OF_HEIGHT * heights, _RADIUS_OF_ROOM * room))


def _polygons(corners: np.ndarray, rings: np.ndarray) -> np.ndarray:
    if not len(corners):
        return np.empty(0, object)
    return np.asarray(shapely.polygons(shapely.linearrings(corners, indices=rings)))


def _simplified(patches: np.ndarray) -> np.ndarray:
    """Valid outlines with fewer corners. Keeping the topology is slow, and few need it."""
    lines = shapely.simplify(shapely.boundary(patches), _TOLERANCE, preserve_topology=False)
    is_sound = shapely.is_simple(lines) & (shapely.get_num_points(lines) > 4)
    corners, rings = shapely.get_coordinates(lines[is_sound], return_index=True)
    crowns = patches.copy()
    crowns[is_sound] = _polygons(corners, rings)
    whole = shapely.polygons(shapely.get_exterior_ring(shapely.buffer(patches[~is_sound], 0)))
    crowns[~is_sound] = shapely.simplify(whole, _TOLERANCE)
    return crowns


def _summits(rise: np.ndarray, peaks: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The centre of each chosen crown's cells, weighted by their positive `rise`."""
    cells = np.nonzero((peaks >= 0) & (rise > 0))
    total, x, y = (np.bincount(peaks[cells], rise[cells] * by, peaks.size) for by in (1, *cells))
    return np.column_stack([x[chosen], y[chosen]]) / total[chosen, None]
