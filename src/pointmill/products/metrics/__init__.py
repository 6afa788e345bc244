"""The metrics of an area-based forest inventory."""

from pointmill.products.metrics.product import Metrics

__all__ = ["Metrics"]
