"""A classified cloud seen from above, with relief shading and a legend."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pointmill.config.classes import code_name
from pointmill.pictures.colours import INK, PAPER, colours_of

_POINTS_PER_CELL = 2
_LEGEND_HEIGHT = 44


def top_view(
    xyz: np.ndarray, codes: np.ndarray, names: Mapping[int, str], width: int = 900
) -> Image.Image:
    """North is up. Each cell shows the class of its highest point."""
    corner, extent = xyz[:, :2].min(axis=0), np.ptp(xyz[:, :2], axis=0)
    cell = max(np.sqrt(extent.prod() * _POINTS_PER_CELL / len(xyz)), extent.max() / width, 1e-3)
    columns, rows = (extent // cell).astype(int) + 1
    order = np.argsort(xyz[:, 2])
    column, row = ((xyz[order, :2] - corner) // cell).astype(int).T
    top = np.full((rows, columns), -1)
    np.maximum.at(top, (rows - 1 - row, column), np.arange(len(order)))
    padded = np.pad(top, 1, constant_values=-1)
    beside = np.max([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]], 0)
    top = np.where(top < 0, beside, top)  # closes the gaps between points

    shown, z = codes[order][top], np.pad(xyz[order, 2][top], ((1, 0), (1, 0)), mode="edge")
    rise = (z[1:, 1:] - z[:-1, :-1]) / cell  # lit from the north-west
    pixels = colours_of(shown) * (0.95 + 0.25 * rise / (np.abs(rise) + 1))[..., None]
    pixels[top < 0] = PAPER

    scale = width / max(rows, columns)
    view = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    view = view.resize(
        (round(columns * scale) or 1, round(rows * scale) or 1), Image.Resampling.NEAREST
    )
    page = Image.new("RGB", (width, view.height + _LEGEND_HEIGHT), PAPER)
    page.paste(view)
    present = np.unique(shown[top >= 0]).tolist()
    _draw_legend(page, {code: names.get(code, code_name(code)) for code in present})
    return page


def _draw_legend(page: Image.Image, names: Mapping[int, str]) -> None:
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    x, y = 12.0, page.height - _LEGEND_HEIGHT // 2
    for code, name in names.items():
        draw.rectangle((x, y - 8, x + 16, y + 8), tuple(colours_of(np.array(code)).tolist()))
        draw.text((x + 22, y), f"{name} ({code})", INK, font, anchor="lm")
        x += 46 + draw.textlength(f"{name} ({code})", font)
