"""The viewer's colour modes: class, height, intensity, RGB, confidence and difference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib import colormaps

from pointmill.cloud import CONFIDENCE, HEIGHT, PointCloud, class_codes, numbers
from pointmill.config.classes import UNLABELLED_CODES, Classes
from pointmill.viewer.excerpt import DIFFERENT, RGB, SAME, UNCOMPARED, Excerpt
from pointmill.visualization.colours import RIGHT, UNSCORED, WRONG, Colour, colours_of, css
from pointmill.visualization.top_view import Plan

_RELIEF_CELLS = 1500  # along the longer side
_VERDICTS = {
    SAME: ("same", RIGHT),
    DIFFERENT: ("different", WRONG),
    UNCOMPARED: ("not compared", UNSCORED),
}


@dataclass(frozen=True)
class Colouring:
    """A colour for each point, and its legend."""

    colours: np.ndarray  # N x 3 bytes
    key: str = ""  # HTML


def colourings(
    excerpt: Excerpt, classes: Classes, verdicts: np.ndarray | None
) -> dict[str, Callable[[], Colouring]]:
    """The colour modes that the cloud has the fields for, by name. The first is the default."""
    cloud, modes = excerpt.cloud, dict[str, Callable[[], Colouring]]()
    codes = class_codes(cloud)
    filled = {name for name, values in cloud.fields.items() if values.any()}
    if verdicts is not None:
        modes["difference"] = partial(_differences, cloud, verdicts)
    if not np.isin(codes, UNLABELLED_CODES).all() or codes.min() != codes.max():
        modes["class"] = lambda: Colouring(_shaded(colours_of(codes, classes), cloud))
    modes["height"] = partial(_ramp, cloud.xyz[:, 2], "viridis", " m")
    if HEIGHT in filled:
        modes["height above ground"] = partial(_ramp, numbers(cloud, HEIGHT), "viridis", " m")
    if "intensity" in filled:
        modes["intensity"] = partial(_ramp, numbers(cloud, "intensity"), "cividis")
    if cloud.fields.keys() >= set(RGB) and filled & set(RGB):
        modes["rgb"] = partial(_rgb, cloud)
    if CONFIDENCE in filled:
        modes["confidence"] = partial(_ramp, numbers(cloud, CONFIDENCE), "plasma_r", ends=(0.5, 1))
    return modes


def swatch(colour: Colour) -> str:
    style = f"display: inline-block; width: 12px; height: 12px; background: {css(colour)}"
    return f'<span style="{style}; outline: 1px solid #0003"></span>'


def _differences(cloud: PointCloud, verdicts: np.ndarray) -> Colouring:
    table = np.array([colour for _, colour in _VERDICTS.values()])
    fractions = np.bincount(verdicts, minlength=len(table)) / len(verdicts)
    key = (f"{swatch(ink)} {name}: {fractions[n]:.1%}" for n, (name, ink) in _VERDICTS.items())
    return Colouring(_shaded(table[verdicts], cloud), "<br>".join(key))


def _shaded(colours: np.ndarray, cloud: PointCloud) -> np.ndarray:
    """Add relief shading, since points of one colour show no shape by themselves."""
    lit = colours * Plan(cloud.xyz, _RELIEF_CELLS).lighting[:, None].astype(np.float32)
    return np.asarray(lit.clip(0, 255).astype(np.uint8))


def _ramp(
    values: np.ndarray, name: str, unit: str = "", ends: tuple[float, float] | None = None
) -> Colouring:
    """Colour values by a colour map, by default without the extremes, which are often strays."""
    known = values[np.isfinite(values)]
    low, high = ends or (np.quantile(known, [0.01, 0.99]) if len(known) else (0, 1))
    ramp = colormaps[name].with_extremes(bad=css(UNSCORED))
    colours = ramp((values - np.float64(low)) / ((high - low) or 1), bytes=True)[:, :3]
    stops = ", ".join(css(stop[:3]) for stop in ramp(np.linspace(0, 1, 9), bytes=True))
    bar = f'<div style="height: 12px; background: linear-gradient(to right, {stops})"></div>'
    ticks = f'{low:.5g}{unit}<span style="float: right">{high:.5g}{unit}</span>'
    return Colouring(colours, bar + ticks)


def _rgb(cloud: PointCloud) -> Colouring:
    """The file's own RGB colours, from 16 bits, 8 bits or fractions."""
    rgb = np.nan_to_num(np.column_stack([numbers(cloud, name) for name in RGB]))
    top = next((top for top in (1, 255) if rgb.max() <= top), 65535)
    return Colouring((rgb * np.float32(255 / top)).clip(0, 255).round().astype(np.uint8))
