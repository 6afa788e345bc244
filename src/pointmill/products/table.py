"""The products. Each is loaded when it is asked for, since they need an extra."""

from importlib import import_module
from typing import TYPE_CHECKING

from pointmill import extras

if TYPE_CHECKING:
    from pointmill.products.product import Product

# The name of each command, function and module, with the command's line of help.
PRODUCTS = {
    "raster": "Make terrain, surface and canopy models, hillshade and density.",
    "footprints": "Outline each building, with its height.",
    "trees": "Find the top, the height and the crown of each tree.",
    "metrics": "Measure a forest's heights, cover and layers, for each cell and each stand.",
    "buildings": "Model each building as solids in CityJSON, with its eaves and its ridge.",
    "lines": "Fit power lines, and find their towers and all that comes too near them.",
    "water": "Outline lakes and rivers in 3D, with their levels.",
    "contours": "Draw smooth contours of the terrain.",
    "volume": "Measure stockpiles and pits, over a base through the rim of each.",
    "change": "Compare the terrain of two dates, and measure cut and fill.",
    "qa": "Check a delivery against a specification, and find its likely errors.",
}


def load(name: str) -> "type[Product]":
    """The product of a command. It is the class of that name, in the module of that name."""
    extras.require("products", "This command")
    return getattr(import_module(f"pointmill.products.{name}"), name.title())
