"""What a report shows of classified points."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from pointmill.cloud import PointCloud, concatenate_clouds, finite_points, subsample
from pointmill.config.classes import IGNORED, code_name
from pointmill.progress import counted, meter
from pointmill.segmentation.metrics import Scores, TerrainError
from pointmill.segmentation.panoptic import PanopticQuality
from pointmill.visualization.colours import GREY, INK, RIGHT, UNSCORED, WRONG, Colour, palette
from pointmill.visualization.top_view import CrossSection, TopView, side_view

POINTS_DRAWN = 400_000
_SIDE = 440  # pixels; with four tiles, this keeps even pictures of noise within the page's 5 MB
_MOST_FILES = 20
_TERRAIN_STEPS = (-1.0, -0.3, 0.3, 1.0)  # metres
_TERRAIN_ERRORS = {
    "over 1 m too low": (0, 70, 160),
    "0.3 to 1 m too low": (120, 170, 230),
    "within 0.3 m": UNSCORED,
    "0.3 to 1 m too high": (235, 150, 190),
    "over 1 m too high": WRONG,
}
_SURFACES = {"points": GREY, "true terrain": INK, "predicted terrain": (230, 120, 0)}
_SURFACE_DOTS = 3000  # along a section


@dataclass(frozen=True)
class Tile:
    """A file that a report pictures.

    Its `chunks` are in metres, with class numbers in the fields `true` and `predicted`.
    """

    name: str
    scores: Scores
    count: int
    chunks: Callable[[], Iterable[PointCloud]]


@dataclass(frozen=True)
class Terrain:
    """A tile whose terrain is pictured. Its `grid` has the reference's, with the field `error`."""

    tile: Tile
    grid: Callable[[], Iterable[PointCloud]]


@dataclass(frozen=True)
class _Views:
    tile: Tile
    extent: np.ndarray
    cut: CrossSection
    above: dict[str, Image.Image]
    across: dict[str, Image.Image]


@dataclass(frozen=True)
class PointReportData:
    """The scores and the worst tiles that a segmentation report shows."""

    TEMPLATE: ClassVar[str] = "points.html"

    scores: Scores
    worst: Sequence[Tile]
    files: Sequence[tuple[str, Scores]] = ()  # the worst first
    terrains: Sequence[tuple[str, TerrainError]] = ()  # likewise
    worst_terrain: Terrain | None = None
    failed: Sequence[str] = ()
    panoptic: PanopticQuality | None = None

    @property
    def terrain(self) -> TerrainError | None:
        return TerrainError.mean(error for _, error in self.terrains)

    @cached_property
    def colours(self) -> dict[str, Colour]:
        classes = self.scores.classes
        return dict(zip(classes.names, palette(classes), strict=True))

    def content(self) -> dict[str, Any]:
        with meter("Drawing", len(self.worst)) as bar:
            views = []
            for tile in self.worst:
                views.append(self._views(tile))
                bar.advance(1)
        las = self.scores.classes.follows_las
        return {
            "views": list(filter(None, views)),
            "ignored": {f"{c} {code_name(c, las)}": row for c, row in self.scores.ignored.items()},
            "verdicts": {"right": RIGHT, "wrong": WRONG, "not scored": UNSCORED},
            "most_files": _MOST_FILES,
            "terrain_view": self.worst_terrain and self._terrain_views(self.worst_terrain),
            "terrain_errors": _TERRAIN_ERRORS | _SURFACES,
            "terrain_confusion": self.worst_terrain and _main_confusion(self.worst_terrain.tile),
        }

    def _views(self, tile: Tile) -> _Views | None:
        """Draw a tile from above and in section.

        From above, a sample of the points is enough. The section has all within its strip.
        """
        cloud = concatenate_clouds(subsample(tile.chunks(), POINTS_DRAWN / tile.count))
        if not len(cloud := cloud[finite_points(cloud.xyz)]):
            return None
        plan = TopView(cloud.xyz, _SIDE)
        cut = CrossSection.through(cloud.xyz, wrong_points(cloud))
        above = {
            title: plan.draw(*colouring, cut.ends)
            for title, colouring in self._colourings(cloud).items()
        }
        return _Views(tile, plan.extent, cut, above, self._sections(tile, cut))

    def _terrain_views(self, terrain: Terrain) -> _Views | None:
        """Map the terrain's error, and cut through the tile where it is largest."""
        grid = concatenate_clouds(
            [PointCloud(np.empty((0, 3)), {"error": np.empty(0)}), *terrain.grid()]
        )
        if not len(grid):
            return None
        errors, plan = grid.fields["error"], TopView(grid.xyz, _SIDE)
        cut = CrossSection.through(grid.xyz, np.abs(errors) >= np.abs(errors).max() / 2)
        colours = np.array(list(_TERRAIN_ERRORS.values()), np.uint8)[
            np.digitize(errors, _TERRAIN_STEPS)
        ]
        above = {"Terrain error": plan.draw(colours, np.abs(errors) > _TERRAIN_STEPS[-1], cut.ends)}
        strip = concatenate_clouds(c[cut.holds(c.xyz)] for c in terrain.tile.chunks()).xyz
        lines = [
            strip,
            *(_profile(grid.xyz + np.outer(own, [0, 0, 1]), cut) for own in (0 * errors, errors)),
        ]
        kinds = np.repeat(np.arange(3), [*map(len, lines)])
        inks = np.array(list(_SURFACES.values()), np.uint8)[kinds]
        across = {"Both terrains": side_view(np.concatenate(lines), cut, inks, kinds)}
        return _Views(terrain.tile, plan.extent, cut, above, across)

    def _sections(self, tile: Tile, cut: CrossSection) -> dict[str, Image.Image]:
        strip = concatenate_clouds(chunk[cut.holds(chunk.xyz)] for chunk in tile.chunks())
        return {
            title: side_view(strip.xyz, cut, *colouring)
            for title, colouring in self._colourings(strip).items()
        }

    def _colourings(self, cloud: PointCloud) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
        """The colour of each point and which points must not be hidden, for each picture."""
        true, predicted = cloud.fields["true"], cloud.fields["predicted"]
        by_class = np.array([*self.colours.values(), UNSCORED], np.uint8)  # IGNORED is the last
        verdicts = np.array([RIGHT, WRONG, UNSCORED], np.uint8)
        errors = verdicts[np.where(true == IGNORED, IGNORED, true != predicted)]
        return {
            "Truth": (by_class[true], None),
            "Prediction": (by_class[predicted], None),
            "Errors": (errors, wrong_points(cloud)),
        }


def _profile(nodes: np.ndarray, cut: CrossSection) -> np.ndarray:
    """Close dots along a section, through the row of a surface's nodes that is nearest to it."""
    away = np.abs(nodes[:, 1] - cut.y)
    row = nodes[nodes[:, 1] == nodes[away.argmin(), 1]]
    row, x = row[row[:, 0].argsort()], np.linspace(cut.ends[0, 0], cut.ends[1, 0], _SURFACE_DOTS)
    x = x[(x >= row[0, 0]) & (x <= row[-1, 0])]
    return np.column_stack([x, np.full(len(x), cut.y), np.interp(x, row[:, 0], row[:, 2])])


def _main_confusion(tile: Tile) -> str:
    """A sentence on the commonest error that puts points into the ground or takes them out."""
    classes = tile.scores.classes
    counts, is_ground = (
        tile.scores.confusion[:, : len(classes)],
        np.arange(len(classes)) == classes.ground,
    )
    counts = counts * (is_ground[:, None] != is_ground)
    true, given = np.unravel_index(counts.argmax(), counts.shape)
    taken = f"{counted(int(counts.max()), 'point')} of {classes.names[true]}"
    return f"The main cause is that {taken} became {classes.names[given]}." * bool(counts.any())


def wrong_points(cloud: PointCloud) -> np.ndarray:
    true = cloud.fields["true"]
    return np.asarray((true != IGNORED) & (true != cloud.fields["predicted"]))
