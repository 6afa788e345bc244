"""Cross-sections: a strip of a cloud, seen from the side."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pointmill.visualization.colours import INK, PAPER

_LONGEST = 100.0  # metres
_DEPTH = 0.02  # of the length
_WIDTH, _TALLEST, _FOOT = 1130, 340, 20  # pixels
_DOT = 2


@dataclass(frozen=True)
class Cut:
    """The strip of a cross-section, which runs from west to east."""

    west: float
    y: float
    length: float

    @classmethod
    def through(cls, xyz: np.ndarray, marked: np.ndarray) -> "Cut":
        """The strip with the most marked points or, if none is marked, with the most of any."""
        low, high = xyz[:, :2].min(axis=0), xyz[:, :2].max(axis=0)
        length = float(np.clip(high[0] - low[0], 1e-3, _LONGEST))
        size = np.array([1, _DEPTH]) * length
        cells = (xyz[marked if marked.any() else slice(None), :2] - low) // size
        cells, counts = np.unique(cells[:, 0] + 1j * cells[:, 1], return_counts=True)
        best = cells[counts.argmax()]
        x, y = low + size * [best.real, best.imag + 0.5]
        return cls(float(min(x, high[0] - length)), float(y), length)

    @property
    def depth(self) -> float:
        return _DEPTH * self.length

    @property
    def ends(self) -> np.ndarray:
        return np.array([[self.west, self.y], [self.west + self.length, self.y]])

    def holds(self, xyz: np.ndarray) -> np.ndarray:
        off_centre = np.abs(xyz[:, :2] - self.ends.mean(axis=0))
        inside = (off_centre <= 0.501 * np.array([self.length, self.depth])).all(axis=1)
        return np.asarray(inside & np.isfinite(xyz[:, 2]))


def side_view(
    xyz: np.ndarray, cut: Cut, colours: np.ndarray, first: np.ndarray | None = None
) -> Image.Image:
    """Draw a cross-section from the south, to scale. Points marked `first` hide the others."""
    low, high = np.quantile(xyz[:, 2], [0.0005, 0.9995]) if len(xyz) else (0, 0)  # without strays
    scale = min(_WIDTH / cut.length, _TALLEST / max(high - low, 1e-3))
    rows = int((high - low) * scale) + 3 * _DOT
    order = np.lexsort([-xyz[:, 1], *([] if first is None else [first])])
    column, row = np.rint((xyz[order][:, ::2] - [cut.west, high]) * [scale, -scale]).T
    inside = (row >= -_DOT) & (row <= rows - 2 * _DOT)
    column = column[inside].clip(0, _WIDTH).astype(int)
    row = row[inside].astype(int) + _DOT

    canvas = np.full((rows + _FOOT, _WIDTH + _DOT, 3), PAPER, np.uint8)
    down, right = np.divmod(np.arange(_DOT**2), _DOT)
    canvas[row[:, None] + down, column[:, None] + right] = colours[order][inside, None]
    draw = ImageDraw.Draw(picture := Image.fromarray(canvas))
    bar, y = 10 ** np.floor(np.log10(cut.length / 3)), rows + _FOOT // 2
    draw.line((0, y, bar * scale, y), INK, 2)
    draw.text((bar * scale + 6, y), f"{bar:g} m", INK, ImageFont.load_default(12), anchor="lm")
    return picture
