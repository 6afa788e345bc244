"""The tools, each of which turns its parameters into one command."""

import json
from pathlib import Path
from typing import Any

from qgis.core import Qgis, QgsProcessingException, QgsProcessingOutputHtml
from qgis.core import QgsProcessingParameterBoolean as Boolean
from qgis.core import QgsProcessingParameterCrs as Crs
from qgis.core import QgsProcessingParameterDefinition as Parameter
from qgis.core import QgsProcessingParameterEnum as Choice
from qgis.core import QgsProcessingParameterFeatureSource as Features
from qgis.core import QgsProcessingParameterFile as File
from qgis.core import QgsProcessingParameterFileDestination as NewFile
from qgis.core import QgsProcessingParameterFolderDestination as NewFolder
from qgis.core import QgsProcessingParameterNumber as Number

from .tool import FOLDER, Call, Tool

_GEOPACKAGE = "GeoPackage (*.gpkg)"
_LAYERS = f"{_GEOPACKAGE};;Shapefile (*.shp);;3D DXF (*.dxf);;GeoJSON (*.geojson);;CSV (*.csv)"
_PRODUCTS = ["dtm", "dsm", "chm", "hillshade", "density"]
_DELIVERABLES = ["points", *_PRODUCTS, "footprints", "trees", "qa"]
_DELIVERABLES += ["water", "contours", "volume", "metrics", "buildings", "lines"]


class Deliver(Tool):
    """Classifies raw tiles and makes every product, in one pass. What you leave empty comes from
    the job file, such as the job.yaml of an earlier delivery. Without one, it makes the points as
    LAZ, four rasters with cells of 1 m, footprints, trees and the check.
    """

    TITLE = "All products in one pass"  # the toolbox sorts by title, and this one comes first

    def own_parameters(self) -> list[Parameter]:
        # No defaults, since an option that is given overrules the job file.
        return [
            _choice("PRODUCTS", "Products", _DELIVERABLES, several=True),
            _model(),
            Boolean("OWN_CLASSES", "Use the files' own classes, and no model", False),
            File("JOB", "Job file", optional=True, fileFilter="YAML files (*.yaml *.yml)"),
            _corrections(optional=True),
            *_of_the_check(),
            _water(),
            _polygons("ZONES", "Zones, for the volume or the metrics"),
            _register(),
            _number("RESOLUTION", "Cell size in metres", None),
            _number("GRID", "Size of the tiles in metres, if not those of the inputs", None),
            _polygons("INDEX", "Or a tile index, with the field name"),
            Crs("TO_CRS", "CRS of the delivery, if not that of the inputs", optional=True),
            _choice("FORMAT", "Format of the points (QGIS draws copc)", ["copc", "laz", "las"]),
            NewFolder("OUTPUT", "Delivery"),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out, model = call.destination("OUTPUT"), call.path("MODEL")
        if model and call.is_on("OWN_CLASSES"):
            raise QgsProcessingException("Choose a model or the files' own classes, not both.")
        crs = self.parameterAsCrs(call.values, "TO_CRS", call.context)
        report = call.run(
            ["deliver"],
            json=True,
            out=out,
            job=call.path("JOB"),
            product=call.choices("PRODUCTS"),
            model="none" if call.is_on("OWN_CLASSES") else model,
            fixes=call.polygons("FIXES"),
            **_for_the_check(call),
            water=call.polygons("WATER"),
            zones=call.polygons("ZONES"),
            register=call.polygons("REGISTER"),
            resolution=call.text("RESOLUTION") and call.number("RESOLUTION"),
            grid=call.polygons("INDEX") or (call.text("GRID") and call.number("GRID")),
            to_crs=crs.isValid() and (crs.authid() or crs.toWkt()),
            format=call.text("FORMAT"),
        )
        results = {"OUTPUT": out}
        for path in map(Path, json.loads(report)["outputs"]):
            call.load_file(path)
            if path.suffix == ".html":
                results["REPORT"] = str(path)
        return results

    def initAlgorithm(self, _: object = None) -> None:
        super().initAlgorithm()
        self.addOutput(QgsProcessingOutputHtml("REPORT", "Report"))


class Classify(Tool):
    """Writes a classified copy of each point cloud. The inputs are not changed. Corrections are
    polygons with the field class, and perhaps from_class, z_min and z_max.
    """

    TITLE = "Classify"

    def own_parameters(self) -> list[Parameter]:
        return [
            _model(),
            _corrections(optional=True),
            Boolean("CONFIDENCE", "Add the confidence, which the check uses", False),
            Boolean("NORMALIZE", "Make z the height above the ground", False),
            Boolean("COPC", "Write COPC, which QGIS shows at once", True),
            NewFolder("OUTPUT", "Classified clouds"),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out = call.destination("OUTPUT")
        report = call.run(
            ["predict", call.path("MODEL") or "aerial"],
            json=True,
            out=f"{out}/",
            fixes=call.polygons("FIXES"),
            confidence=call.is_on("CONFIDENCE"),
            normalize=call.is_on("NORMALIZE"),
            format=call.is_on("COPC") and "copc",
        )
        done = json.loads(report)  # with a grid, the outputs belong to no one file
        for path in map(Path, done.get("outputs") or (file["output"] for file in done["files"])):
            call.load(str(path), path.name, "PointCloud")
        return {"OUTPUT": out}


class Terrain(Tool):
    """Makes seamless rasters from classified point clouds: the terrain (dtm), the surface (dsm),
    the canopy's height (chm), a hillshade and the density of points.
    """

    TITLE = "Terrain and other rasters"

    def own_parameters(self) -> list[Parameter]:
        return [
            Choice("PRODUCTS", "Rasters", _PRODUCTS, True, ["dtm"], usesStaticStrings=True),
            _number("RESOLUTION", "Cell size in metres", 1),
            _water(),
            NewFolder("OUTPUT", "Rasters"),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out = call.destination("OUTPUT")
        products = call.tool.parameterAsEnumStrings(call.values, "PRODUCTS", call.context)
        options = {"resolution": call.number("RESOLUTION"), "water": call.polygons("WATER")}
        call.run(["raster"], out=out, product=",".join(products), **options)
        for product in products:
            call.load(str(Path(out, f"{product}.vrt")), product, "Raster")
        return {"OUTPUT": out}


class Water(Tool):
    """Outlines the lakes and rivers that the terrain is flattened to, with their levels. You can
    edit the result, and choose it as the water of another tool.
    """

    TITLE = "Water bodies"

    def own_parameters(self) -> list[Parameter]:
        return [NewFile("OUTPUT", "Water", _LAYERS)]

    def perform(self, call: Call) -> dict[str, Any]:
        call.run(["water"], out=(out := call.destination("OUTPUT")))
        call.load_layer(out, "water", "Water")
        return {"OUTPUT": out}


class Contours(Tool):
    """Draws smooth contours of the terrain as 3D lines. Every fifth is an index line."""

    TITLE = "Contours"

    def own_parameters(self) -> list[Parameter]:
        return [
            _number("INTERVAL", "Interval in metres", 0.5),
            _water(),
            NewFile("OUTPUT", "Contours", _LAYERS),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out, interval = call.destination("OUTPUT"), call.number("INTERVAL")
        call.run(["contours"], out=out, interval=interval, water=call.polygons("WATER"))
        call.load_layer(out, "contours", "Contours")
        return {"OUTPUT": out}


class Volume(Tool):
    """Measures stockpiles in cubic metres. Draw a polygon around the foot of each."""

    TITLE = "Volumes"

    def own_parameters(self) -> list[Parameter]:
        return [_polygons("ZONES", "Zones", optional=False), NewFile("OUTPUT", "Volumes", _LAYERS)]

    def perform(self, call: Call) -> dict[str, Any]:
        call.run(["volume"], out=(out := call.destination("OUTPUT")), zones=call.polygons("ZONES"))
        call.load_layer(out, "volumes", "Volumes")
        return {"OUTPUT": out}


class Change(Tool):
    """Compares the terrain with that of an earlier date, once their shift is taken out. It gives
    the difference, polygons of real change, and the cut and fill in any zones.
    """

    TITLE = "Change since an earlier date"

    def own_parameters(self) -> list[Parameter]:
        return [
            File("BEFORE", "Point cloud of the earlier date", optional=True),
            File("BEFORE_FOLDER", "Or a folder of the earlier date", FOLDER, optional=True),
            _polygons("ZONES", "Zones"),
            _polygons("STABLE", "Ground that has not changed"),
            NewFolder("OUTPUT", "Change"),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out, earlier = call.destination("OUTPUT"), map(call.path, ("BEFORE", "BEFORE_FOLDER"))
        if len(before := list(filter(None, earlier))) != 1:
            raise QgsProcessingException("Choose a point cloud or a folder for the earlier date.")
        zones, stable = call.polygons("ZONES"), call.polygons("STABLE")
        report = call.run(["change", *before], json=True, out=out, zones=zones, stable=stable)
        for path in json.loads(report)["outputs"]:
            call.load_file(Path(path))
        return {"OUTPUT": out}


class Footprints(Tool):
    """Outlines each building in classified point clouds, with its height. With a register, it says
    which of those buildings are unchanged, altered or demolished, and which others are new.
    """

    TITLE = "Building footprints"

    def own_parameters(self) -> list[Parameter]:
        return [
            _number("MIN_AREA", "Smallest area in square metres", 5),
            Boolean("SPLIT", "Split blocks where their roofs step", False),
            _register(),
            NewFile("OUTPUT", "Footprints", _LAYERS),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out, register = call.destination("OUTPUT"), call.polygons("REGISTER")
        options = {"min_area": call.number("MIN_AREA"), "split": call.is_on("SPLIT")}
        call.run(["footprints"], out=out, register=register, **options)
        call.load_layer(out, "footprints", "Footprints")
        if register:
            call.load_further(out, "register", "Register")
        return {"OUTPUT": out}


class Buildings(Tool):
    """Models each building as solids in LoD 1.2 and 1.3, with its ground, eaves and ridge. QGIS
    needs a plug-in such as CityJSON Loader to show the result.
    """

    TITLE = "Buildings in 3D"

    def own_parameters(self) -> list[Parameter]:
        return [_register(), NewFile("OUTPUT", "City model", "CityJSON (*.json)")]

    def perform(self, call: Call) -> dict[str, Any]:
        out = call.destination("OUTPUT")
        call.run(["buildings"], out=out, register=call.polygons("REGISTER"))
        return {"OUTPUT": out}


class Metrics(Tool):
    """Measures a forest's heights, its cover and its layers, for each cell and for any stands."""

    TITLE = "Forest metrics"

    def own_parameters(self) -> list[Parameter]:
        return [
            _number("RESOLUTION", "Cell size in metres", 20),
            _polygons("ZONES", "Stands or plots"),
            NewFolder("OUTPUT", "Metrics"),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out, stands = call.destination("OUTPUT"), call.polygons("ZONES")
        call.run(["metrics"], out=out, resolution=call.number("RESOLUTION"), zones=stands)
        call.load(str(Path(out, "metrics.vrt")), "Metrics", "Raster")
        if stands:
            call.load_layer(str(Path(out, "metrics.gpkg")), "metrics", "Stands")
        return {"OUTPUT": out}


class Lines(Tool):
    """Fits each conductor of a power line. It finds the towers, the places that lie within the
    clearance, and the trees that could fall onto the line.
    """

    TITLE = "Power lines"

    def own_parameters(self) -> list[Parameter]:
        return [_number("CLEARANCE", "Clearance in metres", 5), NewFile("OUTPUT", "Lines", _LAYERS)]

    def perform(self, call: Call) -> dict[str, Any]:
        out = call.destination("OUTPUT")
        call.run(["lines"], out=out, clearance=call.number("CLEARANCE"))
        call.load_layer(out, "conductors", "Conductors")
        for layer in ("towers", "encroachments", "hazard_trees"):
            call.load_further(out, layer, layer.replace("_", " ").capitalize())
        return {"OUTPUT": out}


class Trees(Tool):
    """Finds the top, the height and the crown of each tree in classified point clouds."""

    TITLE = "Trees"

    def own_parameters(self) -> list[Parameter]:
        return [
            _number("MIN_HEIGHT", "Lowest tree in metres", 3),
            NewFile("OUTPUT", "Trees", _LAYERS),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out = call.destination("OUTPUT")
        call.run(["trees"], out=out, min_height=call.number("MIN_HEIGHT"))
        call.load_further(out, "crowns", "Tree crowns")
        call.load_layer(out, "tops", "Tree tops")
        return {"OUTPUT": out}


class Check(Tool):
    """Checks a delivery with no reference labels. It writes a page of findings, and a layer of the
    places that it doubts.
    """

    TITLE = "Check a delivery"

    def own_parameters(self) -> list[Parameter]:
        return [
            *_of_the_check(),
            NewFile("OUTPUT", "Report", "HTML files (*.html)"),
            NewFile("ISSUES", "Doubtful places", _GEOPACKAGE, "TEMPORARY_OUTPUT"),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        page, issues = call.destination("OUTPUT"), call.destination("ISSUES")
        call.run(["qa"], report=page, issues=issues, **_for_the_check(call))
        call.load_layer(issues, "issues", "Doubtful places")
        return {"OUTPUT": page, "ISSUES": issues}


class Learn(Tool):
    """Teaches a model your corrections. Give the tiles that you corrected, and others of the
    survey. They need no labels. Then choose the new model's folder in Classify.
    """

    TITLE = "Learn from corrections"

    def own_parameters(self) -> list[Parameter]:
        return [
            _corrections(optional=False),
            _model(),
            _number("MINUTES", "Minutes to learn for", 1),
            NewFolder("OUTPUT", "New model"),
        ]

    def perform(self, call: Call) -> dict[str, Any]:
        out, model = call.destination("OUTPUT"), call.path("MODEL") or "aerial"
        time = f"{call.number('MINUTES')}m"
        call.run(["train"], init=model, fixes=call.polygons("FIXES"), time=time, out=out)
        return {"OUTPUT": out}


ALGORITHMS = (
    Deliver,
    Classify,
    Terrain,
    Water,
    Contours,
    Volume,
    Change,
    Footprints,
    Buildings,
    Trees,
    Metrics,
    Lines,
    Check,
    Learn,
)


def _model() -> Parameter:
    return File("MODEL", "Model, if not the built-in one", FOLDER, optional=True)


def _polygons(name: str, title: str, optional: bool = True) -> Parameter:
    polygons = [Qgis.ProcessingSourceType.VectorPolygon.value]  # it takes plain numbers
    return Features(name, title, polygons, optional=optional)


def _corrections(optional: bool) -> Parameter:
    return _polygons("FIXES", "Corrections", optional)


def _register() -> Parameter:
    return _polygons("REGISTER", "Register of buildings")


def _water() -> Parameter:
    return _polygons("WATER", "Water, in place of that which is found")


def _of_the_check() -> list[Parameter]:
    return [
        File("CHECKPOINTS", "Table of surveyed ground heights", optional=True),
        _choice("SPEC", "Specification to pass", ["usgs-ql1", "usgs-ql2"]),
        File(
            "LIMITS", "Or a file of limits", optional=True, fileFilter="YAML files (*.yaml *.yml)"
        ),
        _polygons("AREA", "The project's area"),
    ]


def _for_the_check(call: Call) -> dict[str, Any]:
    return {
        "checkpoints": call.path("CHECKPOINTS"),
        "spec": call.path("LIMITS") or call.text("SPEC"),
        "area": call.polygons("AREA"),
    }


def _choice(name: str, title: str, names: list[str], several: bool = False) -> Parameter:
    return Choice(name, title, names, several, optional=True, usesStaticStrings=True)


def _number(name: str, title: str, default: float | None) -> Parameter:
    kind = Qgis.ProcessingNumberParameterType.Double
    return Number(name, title, kind, default, optional=default is None, minValue=0)
