"""The shift between two dates and the noise that is left, both measured on stable ground.

The shift is fitted to the differences and the slopes (Nuth and Kääb, 2011), with weights that
ignore real change. The noise is tabled by what makes a terrain doubtful (Hugonnet et al., 2022):
here its roughness, and the distance to a ground point.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy import ndimage

from pointmill.collection.block import cells_in, grown
from pointmill.errors import PointmillError
from pointmill.geometry.grids import trimmed
from pointmill.geometry.shapes import covering
from pointmill.products.change.surfaces import Dates, Window

_Places = list[tuple[np.ndarray, np.ndarray]]

_SIDE, _MOST_WINDOWS, _PAD = 64, 96, 12  # cells; and windows, which are spread over the survey
_ROUNDS = 4.0, 4.0, 2.0, 1.0, 1.0, 1.0  # cells, over which both surfaces are smoothed in each
_FEWEST = 200  # cells
_LEAST_SLOPE, _LEAST_AGREEMENT = 0.01, 0.5  # of a direction in which a shift can be seen
_LEAST_NOISE, _LEAST_PLAIN = 0.01, 0.1  # metres
_GAPS = np.array([0.5, 1.2, 1.9, 2.5, 3.5, 5])  # cells, between the rows of the noise's table
_ROUGH = 0.02 * 1.6 ** np.arange(10)  # metres, between its columns


@dataclass(frozen=True)
class Alignment:
    shift: np.ndarray  # x, y and z of the later date over the earlier, in metres
    is_sure: bool  # whether the relief showed the shift in both directions of the plan
    table: np.ndarray  # the deviation of a cell's difference
    limit: float  # of detection in a typical cell, at 95% confidence
    least_gap: float  # that a tenth of the cells have; it is 0 unless ground points are few

    def deviation(self, window: Window) -> np.ndarray:
        return np.asarray(self.table.ravel()[_classes(window)])


def align(
    dates: Dates, stable: shapely.Geometry | None, zones: shapely.Geometry, given: np.ndarray | None
) -> Alignment:
    """Measure inside `stable`, or else outside the `zones` if enough ground is left there."""
    places = _stable_cells(dates, stable, zones)
    shift, is_sure = _fitted(dates, places, _ROUNDS) if given is None else (given, True)
    if given is None and np.hypot(*shift[:2]) > dates.cell:  # wide smoothing can lead astray
        fits = (shift, is_sure), _fitted(dates, places, _ROUNDS[-3:])
        shift, is_sure = min(fits, key=lambda fit: _misfit(dates, places, fit[0]))
    windows = [(dates.window(extent, shift), own) for extent, own in places]
    calm = [(window, own & ~_plainly_changed(window)) for window, own in windows]
    windows = calm if sum(own.sum() for _, own in calm) >= _FEWEST else windows
    change = np.concatenate([window.difference[own] for window, own in windows])
    classes = np.concatenate([_classes(window)[own] for window, own in windows])
    table = _noise_table(classes[~np.isnan(change)], change[~np.isnan(change)])
    gaps = np.concatenate([window.gap[own] for window, own in windows])
    limit = 1.96 * float(np.median(table.ravel()[classes]))
    return Alignment(shift, is_sure, table, limit, float(np.quantile(gaps, 0.1)))


def _fitted(dates: Dates, places: _Places, rounds: Sequence[float]) -> tuple[np.ndarray, bool]:
    shift, is_sure = np.zeros(3), False
    for sigma in rounds:
        step, is_sure = _step(_rows(dates, places, shift, sigma))
        shift = shift + step
    return shift, is_sure


def _misfit(dates: Dates, places: _Places, shift: np.ndarray) -> float:
    change = _rows(dates, places, shift, 0)[:, 0]
    return _spread(own) if len(own := change[~np.isnan(change)]) >= _FEWEST / 4 else np.inf


def _rows(dates: Dates, places: _Places, shift: np.ndarray, sigma: float) -> np.ndarray:
    return np.concatenate(
        [_slopes(dates.window(extent, shift), sigma, dates.cell)[own] for extent, own in places]
    )


def _stable_cells(
    dates: Dates, stable: shapely.Geometry | None, zones: shapely.Geometry
) -> _Places:
    """Windows that both dates have, each with the cells in it that are taken for stable."""
    extents, found = np.array(list(_extents(dates))).reshape(-1, 2, 2), []
    if stable is not None:
        extents = extents[
            shapely.intersects(stable, shapely.box(*(extents * dates.cell).reshape(-1, 4).T))
        ]
    for extent in np.random.default_rng(0).permutation(extents):
        window = dates.window(extent := grown(extent, _PAD).astype(np.int64), np.zeros(3))
        is_dry = ~np.isnan(window.difference) & ~window.wet.any(axis=0)
        cells = np.argwhere(trimmed(is_dry, _PAD)) + _PAD
        xy = (cells + extent[0] + 0.5) * dates.cell
        inside, outside = np.zeros((2, *is_dry.shape), bool)
        inside[*cells[slice(None) if stable is None else covering(stable, xy)].T] = True
        outside[:] = inside
        outside[*cells[covering(zones, xy)].T] = False
        found += [(extent, inside, outside)] if inside.any() else []
        if len(found) == _MOST_WINDOWS:
            break
    inside, outside = (sum(int(own[column].sum()) for own in found) for column in (1, 2))
    if inside < _FEWEST:
        where = "in the polygons of --stable" if stable is not None else "in common"
        raise PointmillError(f"The two dates have too little ground {where} to be compared.")
    avoids = stable is None and outside >= max(inside / 10, _FEWEST)
    return [(own[0], own[1 + avoids]) for own in found]


def _extents(dates: Dates) -> Iterator[np.ndarray]:
    for box in dates.after.boxes:
        first, end = cells_in(box, dates.cell)
        for x, y in (
            np.ndindex(*-((first - end) // _SIDE)) if dates.before.reaching(box).keys else ()
        ):
            corner = first + _SIDE * np.array([x, y])
            yield np.array([corner, np.minimum(corner + _SIDE, end)])


def _slopes(window: Window, sigma: float, cell: float) -> np.ndarray:
    """For each cell: the difference, and the slopes to the east and the north at each date."""
    before, after = (
        ndimage.gaussian_filter(z.astype(float), sigma, truncate=2)
        for z in (window.before, window.after)
    )
    change = np.where(window.gap <= max(np.median(window.gap), 1.5), after - before, np.nan)
    return np.stack([change, *np.gradient(before, cell), *np.gradient(after, cell)], axis=-1)


def _step(rows: np.ndarray) -> tuple[np.ndarray, bool]:
    """What to add to the shift. Only slopes that both dates have count, as noise has its own."""
    if len(rows := rows[~np.isnan(rows).any(axis=1)]) < _FEWEST / 4:
        return np.zeros(3), False
    change, before, after = rows[:, 0], rows[:, 1:3], rows[:, 3:]
    residuals, step, is_seen = change - _mode(change), np.zeros(3), np.zeros(2, bool)
    for _ in range(10):
        weights = (1 - (residuals / (4 * _spread(residuals))).clip(-1, 1) ** 2) ** 2
        weights /= weights.sum()
        first, second = (own - weights @ own for own in (before, after))
        slopes, shared = (first + second) / 2, (first.T * weights) @ second
        variances, ways = np.linalg.eigh((shared + shared.T) / 2)
        is_seen = variances > np.maximum(
            _LEAST_SLOPE**2, _LEAST_AGREEMENT * weights @ (slopes @ ways) ** 2
        )
        ways = ways[:, is_seen]
        step[:2] = -ways @ ((weights * change) @ slopes @ ways / (weights @ (slopes @ ways) ** 2))
        left = change + (before + after) / 2 @ step[:2]
        step[2] = weights @ left
        residuals = left - step[2]
    return step, bool(is_seen.all())


def _mode(values: np.ndarray) -> float:
    """The middle of the densest quarter, which is the stable ground even if most has changed."""
    ordered, count = np.sort(values), len(values) // 4
    start = (ordered[count:] - ordered[:-count]).argmin()
    return float(ordered[start + count // 2])


def _spread(residuals: np.ndarray) -> float:
    """The deviation of those around 0, which many outliers hardly widen."""
    sizes = np.abs(residuals)
    spread = float(np.quantile(sizes, 0.25)) / 0.319  # as for a normal distribution
    for _ in range(3):
        spread = 1.4826 * float(np.median(sizes[sizes <= 4 * spread]))
    return max(spread, _LEAST_NOISE / 10)


def _plainly_changed(window: Window) -> np.ndarray:
    """Where measured ground differs smoothly, as noise does not. It would pass for rough ground."""
    change = np.nan_to_num(window.difference)
    smooth = ndimage.uniform_filter(change, 3)
    jitter = np.sqrt(ndimage.uniform_filter((change - smooth) ** 2, 5).clip(0))
    is_plain = (np.abs(smooth) > np.fmax(3 * jitter, _LEAST_PLAIN)) & (window.gap <= 1.5)
    is_plain = ndimage.binary_opening(is_plain, np.ones((3, 3)))
    return np.asarray(ndimage.binary_dilation(is_plain, iterations=3))


def _classes(window: Window) -> np.ndarray:
    row, column = np.searchsorted(_GAPS, window.gap), np.searchsorted(_ROUGH, window.roughness)
    return np.asarray(row * (len(_ROUGH) + 1) + column)


def _noise_table(classes: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Rougher or emptier ground is never surer. A class with few cells goes by those before it."""
    table = np.full((len(_GAPS) + 1, len(_ROUGH) + 1), np.nan)
    for own in np.flatnonzero(np.bincount(classes) >= _FEWEST / 2):
        table.flat[own] = _spread(change[classes == own])
    least = np.nanmin(table, initial=_spread(change))
    for row, column in np.ndindex(table.shape):
        earlier = [table[row - 1, column]] * (row > 0) + [table[row, column - 1]] * (column > 0)
        before = max(earlier, default=least)
        is_beyond = np.isnan(table[row:, column:]).all()
        table[row, column] = np.fmax(table[row, column], before * (1.3 if is_beyond else 1))
    return table.clip(min=_LEAST_NOISE)
