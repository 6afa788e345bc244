"""The delivery check: acceptance against a specification, and the places to look at."""

from pointmill.products.qa.product import Qa

__all__ = ["Qa"]
