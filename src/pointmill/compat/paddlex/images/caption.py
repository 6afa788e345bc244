"""A photograph with its likeliest classes under it."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from pointmill.visualization.colours import INK, PAPER

_WIDTH, _TALLEST, _LINE, _MOST_LINES = 640, 900, 26, 10


def captioned(image: Image.Image, classes: Sequence[tuple[str, float]]) -> Image.Image:
    scale = min(_WIDTH / image.width, _TALLEST / image.height)
    image = image.resize((round(image.width * scale) or 1, round(image.height * scale) or 1))
    shown = classes[:_MOST_LINES]
    page = Image.new("RGB", (_WIDTH, image.height + _LINE * len(shown) + 16), PAPER)
    page.paste(image, ((_WIDTH - image.width) // 2, 0))
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(18)
    for number, (name, score) in enumerate(shown):
        y = image.height + 8 + _LINE * (number + 0.5)
        draw.text((80, y), f"{score:.3f}", INK, font, anchor="rm")
        draw.text((96, y), " ".join(name.split()), INK, font, anchor="lm")
    return page
