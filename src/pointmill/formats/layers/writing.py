"""Writing whole layers, batch by batch, in the format that a file's name gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pointmill.errors import PointmillError
from pointmill.formats.layers.csv_writer import CsvWriter
from pointmill.formats.layers.database import connect, is_database
from pointmill.formats.layers.dxf_writer import DxfWriter
from pointmill.formats.layers.features import Features, LayerWriter
from pointmill.formats.layers.geojson_writer import GeoJsonWriter
from pointmill.formats.layers.geopackage_writer import GeoPackageWriter
from pointmill.formats.layers.shapefile_writer import ShapefileWriter
from pointmill.outputs import Output

_OF_ONE_LAYER: dict[str, Callable[[Output], LayerWriter]] = {
    ".geojson": GeoJsonWriter,
    ".shp": ShapefileWriter,
    ".csv": CsvWriter,
}


@dataclass(frozen=True)
class LayerOutput:
    """The files that a command's layers go to. Make it with `claim`, before any work is done."""

    writers: Mapping[str, LayerWriter]  # by layer

    @classmethod
    def claim(
        cls, path: Path, layers: Sequence[str], *, overwrite: bool, sources: Sequence[Path]
    ) -> "LayerOutput":
        """Raise if writing these layers would lose something.

        Where a file holds one layer, each further one goes to `<name>_<layer>`.
        """

        def output(own: Path) -> Output:
            return Output.claim(own, overwrite=overwrite, source=sources)

        if (suffix := path.suffix.lower()) == ".gpkg":
            return cls(dict.fromkeys(layers, GeoPackageWriter(path, layers, overwrite, sources)))
        if suffix == ".dxf":
            return cls(dict.fromkeys(layers, DxfWriter(output(path))))
        if suffix not in _OF_ONE_LAYER:
            raise PointmillError(
                f"{path}: unknown format. End the name in .gpkg, .geojson, .shp, .dxf or .csv."
            )
        paths = [path, *(_further_file(path, layer) for layer in layers[1:])]
        writers = (_OF_ONE_LAYER[suffix](output(own)) for own in paths)
        return cls(dict(zip(layers, writers, strict=True)))

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for own in self.writers.values() for path in own.paths))

    def write(self, batches: Iterable[Features], crs: str | None) -> None:
        """Write features that are in `crs`. If that fails, the files stay as they were."""
        with ExitStack() as stack:
            writers = dict.fromkeys(self.writers.values())
            add = {writer: stack.enter_context(writer.open(crs)) for writer in writers}
            for features in batches:
                add[self.writers[features.layer]](features)


def has_further_layer(path: Path, layer: str) -> bool:
    """Whether an output has a layer after its first, in the same file or beside it."""
    if not is_database(path):
        return _further_file(path, layer).exists()
    with connect(path) as database:
        query = "SELECT 1 FROM sqlite_master WHERE name = ?"
        return database.execute(query, [layer]).fetchone() is not None


def _further_file(path: Path, layer: str) -> Path:
    return path.with_stem(f"{path.stem}_{layer}")
