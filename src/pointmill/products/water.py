"""The lakes and rivers that the terrain is flattened to, as 3D polygons."""

from pathlib import Path

import numpy as np
import shapely

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.run import Needs, Parts
from pointmill.errors import PointmillError
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from pointmill.geometry.shapes import clipped, scaled
from pointmill.products.product import Made, Product
from pointmill.products.run import ProductRun
from pointmill.progress import counted


class Water(Product):
    """Write a 3D polygon for each lake and each river."""

    @property
    def needs(self) -> Needs:
        return Needs()

    def claim(self, run: ProductRun, out: Path) -> LayerOutput:
        if run.water_choice.is_off:
            raise PointmillError("--water none finds no water. Leave it out, or the product water.")
        return run.claim_layers(out, "water")

    def on_block(self, block: Block) -> Arrays:
        """Nothing, since the water is found before any stage."""
        return {}

    def write(self, run: ProductRun, claimed: LayerOutput, parts: Parts) -> Made:
        frame, bodies = run.frame, run.water.bodies if run.water else ()
        whole = np.array([body.shape for body in bodies], object)
        shapes, owners = clipped(whole, run.region.limit_in_metres)
        shapes = np.array([*map(_on_surface, shapes, whole[owners])], object)
        bodies = [bodies[owner] for owner in owners]
        shapes = scaled(shapes, 1 / frame.metres_per_unit, 1 / frame.metres_per_height_unit)
        levels = np.array([body.level for body in bodies]) / frame.metres_per_height_unit
        fields = {
            "id": np.arange(1, len(bodies) + 1),
            "kind": np.array(["river" if body.is_river else "lake" for body in bodies], object),
            "level": levels.round(3),
            "area": shapely.area(shapes).round(1),
        }
        claimed.write([Features("water", "Polygon Z", shapes, fields)], frame.wkt)
        rivers = sum(body.is_river for body in bodies)
        found = f"Found {counted(len(bodies) - rivers, 'lake')} and {counted(rivers, 'river')}."
        return Made(claimed.paths, {"lakes": len(bodies) - rivers, "rivers": rivers}, found)


def _on_surface(piece: shapely.Geometry, body: shapely.Geometry) -> shapely.Geometry:
    """A piece of a body, whose corners out on the water have the height of the nearest shore."""
    if piece is body or piece.equals_exact(body, 0):
        return piece
    xy, shore = shapely.get_coordinates(piece), shapely.get_parts(body.boundary)
    places = shapely.points(xy)
    nearest = shore[shapely.STRtree(shore).query_nearest(places, all_matches=False)[1]]
    z = shapely.get_z(
        shapely.line_interpolate_point(nearest, shapely.line_locate_point(nearest, places))
    )
    return shapely.set_coordinates(shapely.force_3d(piece), np.column_stack([xy, z]))
