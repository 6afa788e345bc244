"""What the tools share: their inputs, their further options, and the loading of results."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from qgis.core import (
    Qgis,
    QgsProcessing,
    QgsProcessingAlgorithm,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingParameterBoolean,
    QgsProcessingParameterDefinition,
    QgsProcessingParameterFile,
    QgsProcessingParameterMultipleLayers,
    QgsProcessingParameterString,
    QgsProcessingUtils,
    QgsProviderRegistry,
    QgsVectorFileWriter,
)

from . import command

FOLDER = Qgis.ProcessingFileParameterBehavior.Folder


class Tool(QgsProcessingAlgorithm):
    """A tool that runs one command on point clouds. Its docstring is its help."""

    TITLE: ClassVar[str]

    def own_parameters(self) -> list[QgsProcessingParameterDefinition]:
        raise NotImplementedError

    def perform(self, call: "Call") -> dict[str, Any]:
        raise NotImplementedError

    def name(self) -> str:
        return type(self).__name__.lower()

    def displayName(self) -> str:
        return self.TITLE

    def shortHelpString(self) -> str:
        return " ".join((self.__doc__ or "").split())

    def createInstance(self) -> "Tool":
        return type(self)()

    def initAlgorithm(self, _: object = None) -> None:
        clouds = Qgis.ProcessingSourceType.PointCloud
        inputs = [
            QgsProcessingParameterMultipleLayers("INPUT", "Point clouds", clouds, optional=True),
            QgsProcessingParameterFile("FOLDER", "Or a folder of tiles", FOLDER, optional=True),
        ]
        advanced = [
            QgsProcessingParameterBoolean("OVERWRITE", "Replace other files (--overwrite)", False),
            QgsProcessingParameterString("OPTIONS", "More options, as --units ft", optional=True),
        ]
        for parameter in advanced:
            parameter.setFlags(parameter.flags() | Qgis.ProcessingParameterFlag.Advanced)
        for parameter in (*inputs, *self.own_parameters(), *advanced):
            self.addParameter(parameter)

    def processAlgorithm(
        self, values: dict[str, Any], context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        return self.perform(Call(self, values, context, feedback))


@dataclass(frozen=True)
class Call:
    """One use of a tool, with the values that the user gave."""

    tool: Tool
    values: dict[str, Any]
    context: QgsProcessingContext
    feedback: QgsProcessingFeedback

    def text(self, name: str) -> str:
        return self.tool.parameterAsString(self.values, name, self.context)

    def number(self, name: str) -> float:
        return self.tool.parameterAsDouble(self.values, name, self.context)

    def choices(self, name: str) -> str:
        """The chosen names with commas between them, or nothing."""
        if not self.values.get(name, self.tool.parameterDefinition(name).defaultValue()):
            return ""
        return ",".join(self.tool.parameterAsEnumStrings(self.values, name, self.context))

    def is_on(self, name: str) -> bool:
        return self.tool.parameterAsBoolean(self.values, name, self.context)

    def path(self, name: str) -> str:
        """An absolute path, which the command cannot take for an option, or nothing."""
        return _absolute(self.tool.parameterAsFile(self.values, name, self.context))

    def destination(self, name: str) -> str:
        return _absolute(self.tool.parameterAsFileOutput(self.values, name, self.context))

    def polygons(self, name: str) -> str:
        """A GeoPackage with a layer as it is now, unsaved edits included, or nothing."""
        source = self.tool.parameterAsSource(self.values, name, self.context)
        if source is None:
            return ""
        source.setInvalidGeometryCheck(Qgis.InvalidGeometryCheck.NoCheck)  # pointmill mends them
        path = QgsProcessingUtils.generateTempFilename(f"{name.lower()}.gpkg", self.context)
        options = QgsVectorFileWriter.SaveVectorOptions()
        options.layerOptions = ["FID=position"]  # new features have no fid yet
        layout = source.fields(), source.wkbType(), source.sourceCrs()
        writer = QgsVectorFileWriter.create(path, *layout, self.context.transformContext(), options)
        # Unsaved features count down from -1, and are the latest.
        features = sorted(source.getFeatures(), key=lambda own: (own.id() < 0, abs(own.id())))
        is_open = writer.hasError() == QgsVectorFileWriter.WriterError.NoError
        if not (is_open and writer.addFeatures(features)):
            raise QgsProcessingException(f"The polygons cannot be read: {writer.errorMessage()}")
        del writer  # which closes the file
        return path

    def run(self, start: Sequence[str], **options: object) -> bytes:
        """Run a command on the inputs. An option that is False or empty is left out."""
        if not (inputs := self._inputs()) and not options.get("job"):
            raise QgsProcessingException("Choose point clouds, or a folder of tiles.")
        arguments = [*start, *inputs, *self._further_options()]
        for name, value in (options | {"overwrite": self.is_on("OVERWRITE")}).items():
            if value is not False and value != "":
                arguments.append(f"--{name.replace('_', '-')}" + f"={value}" * (value is not True))
        return command.run(arguments, self.feedback)

    def load(self, source: str, title: str, kind: str) -> None:
        """Add a result to the project once the tool ends. `kind` is a `LayerHint`'s name."""
        hint = getattr(QgsProcessingUtils.LayerHint, kind)
        details = QgsProcessingContext.LayerDetails(title, self.context.project(), title, hint)
        details.forceName = True
        self.context.addLayerToLoadOnCompletion(source, details)

    def load_layer(self, path: str, layer: str, title: str) -> None:
        """Load a vector result, by its name if it is in a GeoPackage, which may hold others."""
        has_layers = path.lower().endswith(".gpkg")
        self.load(f"{path}|layername={layer}" if has_layers else path, title, "Vector")

    def load_further(self, out: str, layer: str, title: str) -> None:
        """Load a layer after a command's first. Most formats have it in a file of its own."""
        if (path := Path(out)).suffix.lower() not in (".gpkg", ".dxf"):
            out = str(path.with_stem(f"{path.stem}_{layer}"))
        self.load_layer(out, layer, title)

    def load_file(self, path: Path) -> None:
        """Load a virtual point cloud, a mosaic or each layer of a vector file, but no page."""
        if path.suffix == ".vpc":
            self.load(str(path), "points", "PointCloud")
        elif path.suffix == ".vrt":
            self.load(str(path), path.stem, "Raster")
        elif path.suffix in (".geojson", ".shp", ".dxf"):
            self.load(str(path), path.stem, "Vector")
        elif path.suffix == ".gpkg":
            for layer in QgsProviderRegistry.instance().querySublayers(str(path)):
                is_namesake = layer.name() == path.stem
                title = path.stem if is_namesake else f"{path.stem}: {layer.name()}"
                self.load_layer(str(path), layer.name(), title)

    def _further_options(self) -> list[str]:
        words = shlex.shlex(self.text("OPTIONS"), posix=True)
        words.whitespace_split, words.commenters = True, ""
        words.escape = ""  # a backslash is part of a path on Windows
        try:
            return list(words)
        except ValueError:
            raise QgsProcessingException(
                "More options has a quote that is not closed. Put a path with a space or an "
                "apostrophe in double quotes."
            ) from None

    def _inputs(self) -> list[str]:
        layers = self.tool.parameterAsLayerList(
            self.values, "INPUT", self.context, QgsProcessing.LayerOptionsFlag.SkipIndexGeneration
        )
        paths = [*(_absolute(layer.source()) for layer in layers), self.path("FOLDER")]
        return list(filter(None, paths))


def _absolute(path: str) -> str:
    """A layer's source may be an address."""
    return str(Path(path).absolute()) if path and "://" not in path else path
