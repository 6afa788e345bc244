"""The interfaces of other tools, for their users."""

from pointmill.compat.paddle3d import PP3DConfig

__all__ = ["PP3DConfig"]
