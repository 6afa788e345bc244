"""Writing a layer as a table: its fields, and a place on each feature."""

from collections.abc import Iterator
from contextlib import contextmanager

import shapely

from pointmill.formats.layers.features import Adding, Features, LayerWriter
from pointmill.formats.spreadsheet import csv_lines
from pointmill.outputs import Output


class CsvWriter(LayerWriter):
    def __init__(self, output: Output) -> None:
        self.path, self._output = output.path, output

    @contextmanager
    def open(self, crs: str | None) -> Iterator[Adding]:
        def add(features: Features) -> None:
            if not stream.tell():
                stream.write(csv_lines([[*features.fields, "x", "y"]]))
            places = shapely.bounds(shapely.point_on_surface(features.shapes)).reshape(-1, 4)
            rows = zip(features.rows(), places[:, :2].round(3).tolist(), strict=True)
            stream.write(csv_lines([*fields, *place] for fields, place in rows))
            stream.flush()

        with self._output.open() as stream:
            yield add
