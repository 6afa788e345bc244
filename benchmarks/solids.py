"""A check of CityJSON solids that uses none of pointmill's code."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import shapely


def solids(path: Path) -> Iterator[tuple[str, str, list, np.ndarray]]:
    """The name, the level of detail and the faces of each, with the file's vertices."""
    city = json.loads(path.read_bytes())
    vertices = np.reshape(city["vertices"], (-1, 3)) * city["transform"]["scale"]
    for name, own in city["CityObjects"].items():
        for solid in own.get("geometry", ()):
            yield name, solid["lod"], solid["boundaries"][0], vertices


def volume(faces: list, vertices: np.ndarray) -> float:
    """NaN unless every face is a valid flat polygon, and every edge has two that agree on outside.

    It is negative if they face inward.
    """
    rings = [ring for face in faces for ring in face]
    edges = Counter(edge for ring in rings for edge in pairwise([*ring, ring[0]]))
    if any(count != 1 or edges[edge[::-1]] != 1 for edge, count in edges.items()):
        return np.nan
    total, origin = 0.0, vertices[rings[0][0]]
    for face in faces:
        shell, *holes = (vertices[ring] - origin for ring in face)
        normal = sum(np.cross(own, np.roll(own, -1, axis=0)).sum(axis=0) for own in (shell, *holes))
        kept = np.arange(3) != np.abs(normal).argmax()
        is_valid = shapely.Polygon(shell[:, kept], [own[:, kept] for own in holes]).is_valid
        if not is_valid or np.ptp(shell @ normal) > 1e-6 * np.linalg.norm(normal):
            return np.nan
        total += shell[0] @ normal / 6
    return total
