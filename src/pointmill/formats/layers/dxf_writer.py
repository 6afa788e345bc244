"""Writing layers as a drawing of points and 3D polylines, in the DXF R12 that all CAD reads.

GDAL cannot add a batch to a drawing, and would turn polygons into flat hatches.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import shapely

from pointmill.formats.layers.features import Adding, Features, LayerWriter
from pointmill.outputs import Output

_START = b"0\nSECTION\n2\nHEADER\n9\n$ACADVER\n1\nAC1009\n0\nENDSEC\n0\nSECTION\n2\nENTITIES\n"
_END = b"0\nENDSEC\n0\nEOF\n"
_PLACE = "10\n%.3f\n20\n%.3f\n30\n%.3f\n"
_CLOSED, _IN_3D = 1, 8  # the flags of a polyline


class DxfWriter(LayerWriter):
    def __init__(self, output: Output) -> None:
        self.path, self._output = output.path, output

    @contextmanager
    def open(self, crs: str | None) -> Iterator[Adding]:
        def add(features: Features) -> None:
            count = len(features.shapes)
            heights = np.zeros(count) if features.elevations is None else features.elevations
            names = [features.layer] * count if features.drawn_on is None else features.drawn_on
            shapes = shapely.force_3d(features.shapes, np.nan_to_num(heights))
            for shape, name in zip(shapes, names, strict=True):
                for part in shapely.get_parts(shape):
                    for line in shapely.get_rings(part) if part.area else [part]:
                        stream.write(_entity(line, name).encode())
            stream.flush()

        with self._output.open() as stream:
            stream.write(_START)
            yield add
            stream.write(_END)


def _entity(shape: shapely.Geometry, layer: str) -> str:
    xyz = shapely.get_coordinates(shape, include_z=True)
    if len(xyz) == 1:
        return f"0\nPOINT\n8\n{layer}\n{_PLACE}" % tuple(xyz[0])
    xyz, flags = (xyz[:-1], _IN_3D | _CLOSED) if shape.is_closed else (xyz, _IN_3D)
    vertices = f"0\nVERTEX\n8\n{layer}\n{_PLACE}70\n32\n" * len(xyz) % tuple(xyz.ravel().tolist())
    head = f"0\nPOLYLINE\n8\n{layer}\n66\n1\n10\n0\n20\n0\n30\n0\n70\n{flags}\n"
    return f"{head}{vertices}0\nSEQEND\n8\n{layer}\n"
