"""A scan and its boxes over the images of its cameras, which also shows the calibration."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from pointmill.boxes import Boxes, edges
from pointmill.formats.cameras import View
from pointmill.visualization.colours import INK, PAPER, distinct_colour

_SIZE, _ACROSS = (800, 450), 2
_NEAREST = 0.5  # metres
_DEPTHS = 3, 8, 15, 30, 60  # metres, and the colour of a point at each
_COLOURS = (255, 40, 40), (255, 220, 0), (0, 220, 80), (0, 200, 255), (140, 60, 255)


def camera_picture(
    xyz: np.ndarray, boxes: Boxes, classes: Sequence[str], views: Sequence[View], above: Image.Image
) -> Image.Image:
    """Put the cameras' images under another picture. Points go from red nearby to violet."""
    readable = filter(None, (view.resized(_SIZE) for view in views))
    if not (tiles := [_over_image(view, xyz, boxes, classes) for view in readable]):
        return above
    width, rows = max(_ACROSS * _SIZE[0], above.width), -(-len(tiles) // _ACROSS)
    page = Image.new("RGB", (width, above.height + rows * _SIZE[1]), PAPER)
    page.paste(above, ((width - above.width) // 2, 0))
    for number, tile in enumerate(tiles):
        row, column = divmod(number, _ACROSS)
        page.paste(tile, (column * _SIZE[0], above.height + row * _SIZE[1]))
    return page


def _over_image(view: View, xyz: np.ndarray, boxes: Boxes, classes: Sequence[str]) -> Image.Image:
    pixels, (across, down, depth) = np.array(view.image), view.project(xyz)
    ahead = (depth > _NEAREST) & (across >= 0) & (down >= 0)
    seen = np.flatnonzero(ahead & (across < _SIZE[0] - 1) & (down < _SIZE[1] - 1))
    colours = np.column_stack(
        [np.interp(depth[seen], _DEPTHS, own) for own in np.transpose(_COLOURS)]
    )
    for row, column in np.ndindex(2, 2):
        pixels[down[seen].astype(int) + row, across[seen].astype(int) + column] = colours
    inks = {name: distinct_colour(number) for number, name in enumerate(classes)}
    draw = ImageDraw.Draw(image := Image.fromarray(pixels))
    for ends, name in zip(edges(boxes.values), boxes.names.tolist(), strict=True):
        for edge in np.column_stack(view.project(ends.reshape(-1, 3))).reshape(-1, 2, 3):
            if (edge[:, 2] > _NEAREST).all():
                draw.line(edge[:, :2].ravel().tolist(), inks.get(name, INK), 2)
    return image
