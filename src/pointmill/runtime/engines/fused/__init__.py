"""pointmill's own engine, which runs the default segmentation network as fused Numba kernels."""
