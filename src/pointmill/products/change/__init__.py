"""The change of the terrain between two dates.

`surfaces` makes the terrain of each, `alignment` measures their shift and their noise on stable
ground, `difference` compares them block by block, and `product` writes the result.
"""

from pointmill.products.change.product import Change

__all__ = ["Change"]
