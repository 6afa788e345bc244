"""The pictures of the check's page, and the places on those in pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from PIL import Image

from pointmill.geometry.grids import hillshade
from pointmill.products.qa.overview import Overview
from pointmill.visualization.colours import PAPER, WRONG, Colour

WET, UNSURE = (175, 205, 230), (230, 120, 0)
SIDE = 1000  # of the drawing over a map, along its longer side

Legend = list[tuple[str, Colour]]


@dataclass(frozen=True)
class Maps:
    overview: Overview
    cell: float  # metres

    @property
    def size(self) -> list[float]:
        """The width and the height of a drawing over a map."""
        return list((np.array(self.overview.sums.shape[1:]) * self.cell * self._scale).round(1))

    @property
    def width(self) -> float:
        return self.overview.sums.shape[1] * self.cell

    def place(self, xy: np.ndarray) -> list[list[float]]:
        """N x 2 positions in metres, on a drawing."""
        x, y = ((np.reshape(xy, (-1, 2)) - self.overview.first * self.cell) * self._scale).T
        return list(np.column_stack([x, self.size[1] - y]).round(1).tolist())

    def path(self, shapes: Sequence[shapely.Geometry]) -> str:
        """Polygons as a path of SVG."""
        simple = shapely.simplify(shapely.get_parts(np.array(shapes, object)), 0.5 / self._scale)
        rings = (self.place(shapely.get_coordinates(own)) for own in shapely.get_rings(simple))
        return "".join("M" + " ".join(f"{x:g} {y:g}" for x, y in ring) + "Z" for ring in rings)

    def classes(self) -> Image.Image:
        colours = np.stack([self._mean(own, "seen") for own in ("red", "green", "blue")], axis=-1)
        return _picture(np.where(np.isnan(colours), self._paper, colours))

    def terrain(self) -> Image.Image:
        return _picture(self._shaded)

    def density(self, usual: float) -> tuple[Image.Image, Legend]:
        picture, legend = _ramp(self._mean("pulses", "counted"), float(f"{2 * usual:.2g}") or 1.0)
        return _picture(np.where(np.isnan(picture), self._paper, picture)), [
            *legend,
            ("void", WRONG),
            ("water", WET),
        ]

    def strips(self, limit: float) -> tuple[Image.Image, Legend]:
        picture, legend = _ramp(self._mean("apart", "compared"), 2 * limit, "plasma_r")
        return _picture(np.where(np.isnan(picture), self._pale, picture)), legend

    def unsure(self, unknown: Sequence[np.ndarray]) -> Image.Image:
        """`unknown` are the bounds of the files that have no confidence, which stay blank."""
        weight = np.nan_to_num(self._mean("unsure", "points")).clip(0, 1)[..., None] ** 0.7
        colours = self._pale * (1 - weight) + np.multiply(UNSURE, weight)
        for low, high in (own // self.cell - self.overview.first for own in unknown):
            window = (*map(slice, low.astype(int), high.astype(int) + 1),)
            colours[window] = np.where(weight[window] > 0, colours[window], PAPER)
        return _picture(colours)

    @cached_property
    def _scale(self) -> float:
        return SIDE / (max(self.overview.sums.shape[1:]) * self.cell)

    @cached_property
    def _paper(self) -> np.ndarray:
        return np.where(self.overview["wet"][..., None] > 0, WET, PAPER)

    @cached_property
    def _shaded(self) -> np.ndarray:
        light = hillshade(self._mean("height", "known"), self.cell)[..., None]
        return np.where(np.isnan(light), PAPER, 255 * light**1.2)

    @property
    def _pale(self) -> np.ndarray:
        return 140 + self._shaded * 115 / 255

    def _mean(self, layer: str, over: str) -> np.ndarray:
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(self.overview[layer] / self.overview[over])


def _ramp(values: np.ndarray, most: float, name: str = "viridis") -> tuple[np.ndarray, Legend]:
    from matplotlib import colormaps

    ramp, steps = colormaps[name].resampled(32), (0.0, 0.25, 0.5, 0.75, 1.0)
    colours = np.where(np.isnan(values)[..., None], np.nan, 255 * ramp(values / most)[..., :3])
    inks = zip(steps, ramp(steps, bytes=True).tolist(), strict=True)
    return colours, [(f"{own * most:g}", (r, g, b)) for own, (r, g, b, _) in inks]


def _picture(colours: np.ndarray) -> Image.Image:
    picture = Image.fromarray(colours.transpose(1, 0, 2)[::-1].astype(np.uint8))
    zoom = max(round(0.56 * SIDE / max(picture.size)), 1)
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
