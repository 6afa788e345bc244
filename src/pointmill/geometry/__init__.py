"""Numba kernels on coordinates. They release the GIL, so callers run one tile per thread.

Grids are anchored at the origin of the coordinates, and no result depends on the order of points.
"""
