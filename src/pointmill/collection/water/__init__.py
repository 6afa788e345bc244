"""Water bodies, which the terrain takes as breaklines.

`evidence` looks at each block, `finding` joins what it saw into bodies, `levels` gives those their
heights, and `bodies` is the result as the engine uses it.
"""
