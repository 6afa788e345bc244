"""The colour of each class code."""

import colorsys

import numpy as np

PAPER, GREY, INK = (255, 255, 255), (150, 150, 150), (30, 30, 30)

# The hues that surveyors expect, in shades that differ in lightness too.
_USUAL = {
    0: GREY,
    1: GREY,
    2: (222, 200, 150),
    3: (150, 205, 150),
    4: (70, 165, 115),
    5: (15, 110, 80),
    6: (225, 95, 20),
    7: (204, 121, 167),
    9: (86, 160, 233),
    17: (240, 228, 66),
    18: (130, 70, 160),
    255: GREY,
}
# Okabe and Ito's, which the colour-blind can tell apart.
_DISTINCT = (
    (0, 114, 178),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
)
_GOLDEN = 0.618034  # a step in hue that keeps close codes far apart


def _other(code: int) -> tuple[int, ...]:
    shade = colorsys.hsv_to_rgb(code * _GOLDEN % 1, 0.7, 0.55 + 0.2 * (code % 3))
    return tuple(round(255 * channel) for channel in shade)


_TABLE = np.array([_USUAL.get(code) or _other(code) for code in range(256)], np.uint8)


def colour_of_class(number: int) -> tuple[int, ...]:
    """For classes that have no code."""
    return _DISTINCT[number] if number < len(_DISTINCT) else _other(number)


def colours_of(codes: np.ndarray) -> np.ndarray:
    """Three bytes for each code."""
    return np.asarray(_TABLE[codes])
