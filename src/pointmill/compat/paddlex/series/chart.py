"""A history and its forecast as lines, in a panel for each column."""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pointmill.visualization.colours import GREY, INK, PAPER

_PAST, _AHEAD = (0, 114, 178), (213, 94, 0)
_WIDTH, _PANEL, _LEFT, _RIGHT, _TITLE, _FOOT, _MOST_PANELS = 900, 200, 80, 20, 32, 60, 8
_FINER = 2  # drawn larger and then shrunk, since Pillow's lines are jagged


def forecast_chart(
    lines: Mapping[str, tuple[np.ndarray, np.ndarray]], times: Sequence[str]
) -> Image.Image:
    """Draw the history and the forecast.

    `times` are those of the first row, of the first forecast and of the last.
    """
    shown = list(islice(lines.items(), _MOST_PANELS))
    height, right = _PANEL * len(shown) + _FOOT, _WIDTH - _RIGHT
    page = Image.new("RGB", (_WIDTH * _FINER, height * _FINER), PAPER)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(14 * _FINER)

    def write(x: float, y: float, text: str, anchor: str, colour: tuple[int, ...] = INK) -> None:
        draw.text((x * _FINER, y * _FINER), " ".join(text.split()), colour, font, anchor=anchor)

    def join(points: np.ndarray, colour: tuple[int, ...], width: int) -> None:
        draw.line((points * _FINER).ravel().tolist(), colour, width, "curve")

    for number, (name, (past, ahead)) in enumerate(shown):
        top, bottom = number * _PANEL + _TITLE, (number + 1) * _PANEL
        values = np.concatenate([past, ahead])
        known = np.isfinite(values)
        low, high = values[known].min(), values[known].max()
        x = np.linspace(_LEFT, right, len(values))
        points = np.column_stack([x, np.interp(values, [low, high], [bottom - 4, top])])
        join(np.array([[_LEFT, top], [_LEFT, bottom], [right, bottom]]), GREY, _FINER)
        join(points[: len(past)], _PAST, 2 * _FINER)
        join(points[len(past) - 1 :][known[len(past) - 1 :]], _AHEAD, 2 * _FINER)
        write(_LEFT, top - 8, name, "ls")
        write(_LEFT - 8, top, f"{high:.5g}", "rm")
        write(_LEFT - 8, bottom - 4, f"{low:.5g}", "rm")

    write(_LEFT, height - 40, f"History from {times[0]}", "lm", _PAST)
    write(right, height - 40, f"Forecast from {times[1]} to {times[2]}", "rm", _AHEAD)
    if len(lines) > len(shown):
        write(_LEFT, height - 18, f"The first {len(shown)} of {len(lines)} columns", "lm")
    return page.reduce(_FINER)
