"""Class palettes whose colours stay distinct with any of the three kinds of colour blindness."""

from collections.abc import Iterable, Mapping
from itertools import chain, cycle

import numpy as np

from pointmill.config.classes import BUILDING, GROUND, OTHER, VEGETATION, Classes, code_name

Colour = tuple[int, int, int]

PAPER, GREY, INK = (255, 255, 255), (171, 171, 171), (30, 30, 30)
RIGHT, WRONG, UNSCORED = (175, 205, 230), (190, 0, 90), (235, 235, 235)

# By LAS code: the hues that surveyors expect, in shades that differ in lightness too.
_USUAL = {
    0: GREY,
    OTHER: GREY,
    GROUND: (222, 200, 150),
    3: (195, 250, 195),
    4: (57, 156, 99),
    VEGETATION: (15, 110, 80),
    BUILDING: (230, 82, 0),
    7: (149, 125, 160),
    9: (116, 130, 255),
    17: (239, 247, 29),
    18: (130, 70, 160),
}
_USUAL_NAMES = {code_name(code): colour for code, colour in _USUAL.items()} | {
    "terrain": _USUAL[GROUND],
    "vegetation": _USUAL[VEGETATION],
    "tree": _USUAL[VEGETATION],
    "other": GREY,
}
# Each is the farthest from the usual ones and from those before it.
_SPARE = (
    (102, 34, 0),
    (102, 204, 238),
    (238, 170, 34),
    (68, 68, 102),
    (170, 68, 34),
    (136, 136, 136),
    (34, 68, 68),
    (0, 0, 238),
    (68, 34, 136),
    (238, 68, 204),
    (136, 170, 136),
    (170, 204, 204),
    (102, 102, 136),
    (238, 136, 204),
)
_OKABE_ITO = (
    (0, 114, 178),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
)


def css(colour: Iterable[int]) -> str:
    return f"#{bytes(map(int, colour)).hex()}"


def distinct_colour(number: int) -> Colour:
    """The colour with this index in the palette for lines and boxes."""
    colours = _OKABE_ITO + _SPARE
    return colours[number % len(colours)]


def palette(classes: Classes) -> list[Colour]:
    """A colour for each class: the usual one for its name or else its LAS code, if that is free."""
    by_name = [_USUAL_NAMES.get(name.casefold().removesuffix("s")) for name in classes.names]
    las = classes.follows_las
    by_code = [
        _USUAL.get(codes[0]) if las and codes and name != code_name(codes[0], las=False) else None
        for name, codes in zip(classes.names, classes.codes, strict=True)
    ]
    assigned: dict[int, Colour] = {}
    for index, preferred in chain(enumerate(by_name), enumerate(by_code)):
        if preferred and index not in assigned and preferred not in assigned.values():
            assigned[index] = preferred
    unused = [
        colour for colour in dict.fromkeys(_USUAL.values()) if colour not in assigned.values()
    ]
    spare = cycle([*_SPARE, *unused])
    return [assigned.get(index) or next(spare) for index in range(len(classes))]


def colours_of(codes: np.ndarray, classes: Classes) -> np.ndarray:
    """The N x 3 uint8 colours of these class codes."""
    by_class = np.array([*palette(classes), UNSCORED], np.uint8)  # an ignored code has index -1
    return np.asarray(by_class[classes.index_of_code][codes])


def class_for_each(codes: Iterable[int], names: Mapping[int, str], las: bool = True) -> Classes:
    """A class for each code in `names`, and then for each of the other `codes`.

    Those get their names in LAS, unless `las` is false or `names` shows another scheme.
    """
    las = las and _one_code_each(names).follows_las
    return _one_code_each({**names, **{c: code_name(c, las) for c in codes if c not in names}})


def _one_code_each(names: Mapping[int, str]) -> Classes:
    return Classes(tuple(names.values()), tuple((code,) for code in names))
