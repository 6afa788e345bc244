"""Power lines: their conductors and towers, and what comes too near them."""

from pointmill.products.lines.product import Lines

__all__ = ["Lines"]
