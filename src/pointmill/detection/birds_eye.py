"""A scan and its boxes from above."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pointmill.boxes import Boxes, corners
from pointmill.visualization.colours import INK, PAPER, distinct_colour

_LEGEND_HEIGHT, _BORDER, _OVERSAMPLING = 40, 3.0, 2


def birds_eye(
    xyz: np.ndarray,
    boxes: Boxes,
    classes: Sequence[str],
    truth: Boxes | None = None,
    side: int = 900,
) -> Image.Image:
    """Draw a scan and its boxes from above.

    x points up, and higher points are darker. A line from a box's middle shows its heading, and
    a thin one that ends in a dot where it will be in a second.
    """
    truth = boxes[:0] if truth is None else truth
    ends = np.quantile(xyz[:, :2], [0.005, 0.995], axis=0) if len(xyz) else np.zeros((1, 2))
    shown = np.vstack([ends, boxes.values[:, :2], truth.values[:, :2]])
    high = shown.max(axis=0) + _BORDER
    extent = np.ptp(shown, axis=0) + 2 * _BORDER
    scale = side / extent.max()
    rows, columns = np.maximum(np.ceil(extent * scale), [1, side * 2 // 3]).astype(int).tolist()
    high[1] += (columns / scale - extent[1]) / 2

    def pixels(points: np.ndarray) -> np.ndarray:
        return np.asarray((high - points[..., :2])[..., ::-1] * scale)

    canvas = np.full((rows + _LEGEND_HEIGHT, columns, 3), PAPER, np.uint8)
    xyz = xyz[np.argsort(xyz[:, 2])]
    column, row = np.floor(pixels(xyz)).astype(int).T
    inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
    height = xyz[:, 2] - (np.quantile(xyz[:, 2], 0.2) if len(xyz) else 0)
    canvas[row[inside], column[inside]] = np.interp(height[inside], [0, 1.5], [185, 60])[:, None]

    page = Image.fromarray(canvas)
    page = page.resize(
        (_OVERSAMPLING * columns, _OVERSAMPLING * page.height), Image.Resampling.NEAREST
    )
    draw = ImageDraw.Draw(page)
    font = ImageFont.load_default(14 * _OVERSAMPLING)
    small = ImageFont.load_default(11 * _OVERSAMPLING)
    colours = {name: distinct_colour(number) for number, name in enumerate(classes)}
    for group, width in ((truth, 2), (boxes, 4)):
        bases = _OVERSAMPLING * pixels(corners(group.values)[:, :4])
        for base, box in zip(bases, group, strict=True):
            path = np.vstack([base.mean(axis=0), base[[0, 3]].mean(axis=0), base, base[0]])
            colour = INK if group is truth else colours.get(box.class_name, INK)
            draw.line(path.ravel().tolist(), colour, width, "curve")
            if group is boxes:
                if box.velocity:
                    ends = np.add(box.center[:2], [(0, 0), box.velocity])
                    draw.line((ends := _OVERSAMPLING * pixels(ends)).ravel().tolist(), colour, 2)
                    draw.ellipse([*ends[1] - 4, *ends[1] + 4], colour)
                place = base[:, 0].max() + 6, base[:, 1].mean()
                draw.text(place, f"{box.score:.2f}", colour, small, anchor="lm")

    entries = {name: colour for name, colour in colours.items() if name in boxes.names}
    x, y = 24.0, page.height - _LEGEND_HEIGHT
    for name, colour in (entries | ({"true boxes": INK} if len(truth) else {})).items():
        name = " ".join(name.split())
        draw.rectangle((x, y - 12, x + 32, y + 12), outline=colour, width=4)
        draw.text((x + 44, y), name, INK, font, anchor="lm")
        x += 84 + draw.textlength(name, font)
    end = page.width - 24 - 10 * scale * _OVERSAMPLING
    if end > x + 80:
        draw.line((end, y, page.width - 24, y), INK, 3)
        draw.text((end - 10, y), "10 m", INK, font, anchor="rm")
    return page.reduce(_OVERSAMPLING)
