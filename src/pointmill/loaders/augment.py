"""Random changes to a crop that leave its labels true."""

import numpy as np

from pointmill.config.experiment import Augmentation
from pointmill.tasks.segmentation.fields import FieldLayout
from pointmill.tasks.segmentation.survey import Patch


def thin(patch: Patch, points: int, rng: np.random.Generator) -> Patch:
    """That many of the points, in random order."""
    kept = rng.choice(len(patch.xyz), points, replace=False)
    fields, heights = patch.fields.take(kept, axis=1), patch.heights.take(kept, axis=1)
    return Patch(patch.xyz.take(kept, axis=0), fields, heights, patch.codes[kept], points)


def deform(patch: Patch, settings: Augmentation, voxel: float, rng: np.random.Generator) -> Patch:
    """Turn, mirror, stretch and shift the crop, and stand it on other terrain."""
    angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
    across, up = 1 + settings.scale * rng.uniform(-1, 1, 2)
    cos, sin = across * np.cos(angle), across * np.sin(angle)
    east, north, height = np.ascontiguousarray(patch.xyz.T)
    shift = (rng.uniform(-4, 4, 3) * voxel).tolist()
    x = float(cos * mirror) * east - float(sin) * north + shift[0]
    y = float(sin * mirror) * east + float(cos) * north + shift[1]
    z = float(up) * height + shift[2]

    # Squaring the draws keeps most crops close to the terrain that they came from.
    z += _along(x, y, rng) * float(settings.tilt * rng.random() ** 2)
    heights = patch.heights * float(up)
    if settings.relief:
        gradient = settings.relief * rng.random() ** 3
        for _ in range(2):
            length = float(rng.uniform(3, 12) * voxel)  # a wavelength over 2 pi
            wave = np.sin(_along(x, y, rng) / length + float(rng.uniform(0, 2 * np.pi)))
            z += wave * float(gradient * length / 2)
            heights += (wave + 1) * float(gradient * length / 2)
    return Patch(np.column_stack([x, y, z]), patch.fields, heights, patch.codes, patch.core)


def vary_fields(
    patch: Patch, layout: FieldLayout, settings: Augmentation, rng: np.random.Generator
) -> Patch:
    """Change the brightness as another sensor would, and drop optional fields."""
    fields = patch.fields.copy()
    if "intensity" in layout.features:
        brightness, known = fields[layout.features["intensity"]]
        brightness *= float(np.exp(rng.normal(0, settings.brightness / 2)))
        brightness += known * float(rng.normal(0, settings.brightness))
    bare = rng.random() < settings.field_dropout / 2  # files often lack all of them together
    for name, use in layout.uses.items():
        if use == "optional" and (rng.random() < settings.field_dropout / 2 or bare):
            fields[layout.features[name]] = 0
    return Patch(patch.xyz, fields, patch.heights, patch.codes, patch.core)


def _along(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Distance in a random direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return float(np.cos(angle)) * x + float(np.sin(angle)) * y
