"""Writing points as the client wants them: in an area, on a grid, and in a version of LAS.

Each file is first split into pieces, by tile. Each tile is then put together from its pieces. So
every point is decoded and encoded once, and neither step holds more than a few chunks.
"""
