"""PLY, in ASCII and both byte orders. The vertices are the points; other elements are copied."""
