"""Models, and the engines that run them. Nothing here knows about point clouds."""

from pointmill.runtime.model import Model

__all__ = ["Model"]
