"""The rasters that several products rest on, each as a function of a square and a padding."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from pointmill.config.classes import WIRE
from pointmill.geometry.canopy import fill_rounds, pit_free, pit_free_reach, without_holes
from pointmill.geometry.grids import SquareGrid, highest, neighbours, trimmed
from pointmill.geometry.squares import Square
from pointmill.products.survey import Points, Survey

Surface = Callable[[Square, int], np.ndarray]

_WIRES = 13, WIRE
_COARSE = 2.0  # metres, for a cell
_LIGHT = np.array([-0.5, 0.5, np.sqrt(0.5)])  # from the north-west, 45 degrees up


def surface_model(survey: Survey, terrain: SquareGrid) -> Surface:
    """The highest point of each cell but for wires. Where no pulse came back, the terrain."""
    [tops], cell = survey.grids(lambda points: points.top(~points.having(_WIRES))), survey.plan.cell

    def window(square: Square, pad: int) -> np.ndarray:
        more, ground = fill_rounds(cell), terrain.window(square, pad)
        top = tops.window(square, pad + more)
        filled = np.fmax(trimmed(without_holes(top, cell), more), ground)
        return np.where(np.isnan(ground), trimmed(top, more), filled)

    return window


def canopy_model(survey: Survey, terrain: SquareGrid) -> Surface:
    """The height of vegetation over the terrain, without pits, and 0 where there is none."""
    codes, cell = survey.plant_codes, survey.plan.cell
    if cell > _COARSE:
        return _coarse_canopy(survey, terrain)
    tops, counts = survey.grids(lambda p: p.top(p.having(codes)), lambda p: p.count())

    def window(square: Square, pad: int) -> np.ndarray:
        more = pit_free_reach(cell) + fill_rounds(cell)
        ground, top, count = (grid.window(square, pad + more) for grid in (terrain, tops, counts))
        # At the edge of the data, crowns overhang the last ground point.
        heights = np.nan_to_num(top - without_holes(ground, cell)).clip(0)
        canopy = pit_free(np.where(count > 0, heights, np.nan), cell)
        return trimmed(np.where(np.isnan(ground) & (heights == 0), np.nan, canopy), more)

    return window


def _coarse_canopy(survey: Survey, terrain: SquareGrid) -> Surface:
    """Wide cells have no pits, but the terrain differs within one, so each point gets its own."""
    codes, cell = survey.plant_codes, survey.plan.cell

    def tallest(points: Points) -> np.ndarray:
        xyz, cells = (own[points.having(codes)] for own in (points.xyz, points.cells))
        places = xyz[:, :2] / cell - survey.first_cell(points.square, 2) - 0.5
        ground = without_holes(terrain.window(points.square, 2), cell)
        return highest(
            cells,
            np.nan_to_num(xyz[:, 2] - ndimage.map_coordinates(ground, places.T, order=1)),
            points.side,
        )

    [tops] = survey.grids(tallest)
    return lambda square, pad: np.fmax(
        tops.window(square, pad), 0 * terrain.window(square, pad)
    ).clip(0)


def canopy_reach(cell: float) -> float:
    """The metres by which `canopy_model` reaches."""
    return (pit_free_reach(cell) + fill_rounds(cell)) * cell


def hillshade(heights: np.ndarray, cell: float) -> np.ndarray:
    """The light on each cell, from 0 to 1, by Horn's gradient. Heights are indexed by x, then y."""
    around = neighbours(heights)
    opposite = 2 * heights - around[::-1]  # stands in for a missing neighbour
    around = np.nan_to_num(np.where(np.isnan(around), opposite, around) - heights).reshape(3, 3, -1)
    weights = np.array([1, 2, 1]) / (8 * cell)
    east, north = weights @ (around[2] - around[0]), weights @ (around[:, 2] - around[:, 0])
    light = (_LIGHT[2] - east * _LIGHT[0] - north * _LIGHT[1]) / np.sqrt(1 + east**2 + north**2)
    return np.where(np.isnan(heights), np.nan, light.reshape(heights.shape).clip(0, 1))
