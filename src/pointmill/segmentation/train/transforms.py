"""Transforms: how a training crop is handed to them, and those in the registry.

A transform takes a crop, as a dict of arrays with a row for each point, and a random generator.
The built-in ones have the names and keywords that Open3D-ML's configs use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv

from pointmill.config.training import PlugIn
from pointmill.errors import PointmillError
from pointmill.networks import TRANSFORM_REGISTRY
from pointmill.segmentation.fields import FieldLayout
from pointmill.segmentation.tiling import Patch

Crop = dict[str, np.ndarray]
Rng = np.random.Generator

_WIDEST_CROP = 20_000  # voxels; the grids over a crop grow with its footprint


class Transforms:
    """The transforms of a run, applied in order to a patch."""

    def __init__(self, listed: Sequence[PlugIn], layout: FieldLayout) -> None:
        self._layout = layout
        self._steps = [
            (own.name, TRANSFORM_REGISTRY.build(own.name, own.options, "crop", "rng"))
            for own in listed
        ]
        for name, step in self._steps:
            if isinstance(step, _ColorTransform) and not layout.full_color:
                raise PointmillError(
                    f"The transform {name} needs full colour. Set data.fields.color, with "
                    "data.sensor indoor or terrestrial, or leave it out."
                )

    def __call__(self, patch: Patch, voxel_size: float, rng: Rng) -> Patch:
        if not self._steps:
            return patch
        crop = self._as_crop(patch)
        shapes = {key: values.shape[1:] for key, values in crop.items()}
        for name, step in self._steps:
            if fault := _fault(crop := step(crop, rng), shapes, voxel_size):
                raise PointmillError(f"The transform {name} {fault}.")
        return self._as_patch(crop).pick(rng.permutation(len(crop["xyz"])))  # the first are scored

    def _as_crop(self, patch: Patch) -> Crop:
        """Each field's last feature says whether it is known, and stands apart as `has_`."""
        crop = {"xyz": patch.xyz, "label": patch.codes, "heights": patch.heights.T}
        crop["context"] = patch.odds.T
        crop |= {} if patch.objects is None else {"instance": patch.objects}
        for name, rows in self._layout.features.items():
            crop[name], crop[f"has_{name}"] = patch.fields[rows][:-1].T, patch.fields[rows][-1]
        if self._layout.full_color:
            crop["color"] = (crop["color"] + 1) / 2
        return {key: values.copy() for key, values in crop.items()}

    def _as_patch(self, crop: Mapping[str, np.ndarray]) -> Patch:
        crop = {key: np.asarray(values, np.float32) for key, values in crop.items()}
        if self._layout.full_color:
            crop["color"] = 2 * crop["color"] - 1
        fields = np.empty((self._layout.width, len(crop["xyz"])), np.float32)
        for name, rows in self._layout.features.items():
            known = crop[f"has_{name}"]
            fields[rows] = [*(crop[name].T * known), known]
        heights, odds = crop["heights"].T.copy(), crop["context"].T.copy()
        xyz = np.ascontiguousarray(crop["xyz"])
        return Patch(
            xyz,
            fields,
            heights,
            odds,
            crop["label"].astype(np.uint8),
            len(xyz),
            crop.get("instance"),
        )


def _fault(crop: object, shapes: Mapping[str, tuple[int, ...]], voxel_size: float) -> str | None:
    """What is wrong with a transform's result, if anything."""
    if not isinstance(crop, Mapping):
        return f"must return the crop, not a {type(crop).__name__}"
    if odd := crop.keys() ^ shapes.keys():
        return f"added or removed {min(odd)!r}. A crop has {', '.join(shapes)}"
    if not np.ndim(crop["xyz"]) or not (points := len(crop["xyz"])):
        return "left no point"
    for key, shape in shapes.items():
        if np.shape(crop[key]) != (points, *shape):
            return (
                f"gave {key} the shape {np.shape(crop[key])}, not {(points, *shape)}. To drop "
                "points, drop the same rows of every array"
            )
        if not np.isfinite(crop[key]).all():
            return f"made {key} NaN or infinite"
    if np.abs(crop["xyz"]).max() > _WIDEST_CROP * voxel_size / 2:
        return f"moved points over {_WIDEST_CROP // 2:,} voxels from the crop's middle"
    return None


@dataclass(frozen=True)
class RandomDropout:
    """Drops this share of the points."""

    dropout_ratio: float = 0.2

    def __call__(self, crop: Crop, rng: Rng) -> Crop:
        points = len(crop["xyz"])
        kept = rng.permutation(points)[: max(round(points * (1 - self.dropout_ratio)), 1)]
        return {key: values[kept] for key, values in crop.items()}


class _ColorTransform:
    """A change of N x 3 colours from 0 to 1."""

    def change(self, color: np.ndarray, rng: Rng) -> np.ndarray:
        raise NotImplementedError

    def __call__(self, crop: Crop, rng: Rng) -> Crop:
        return crop | {"color": self.change(crop["color"], rng).clip(0, 1)}


@dataclass(frozen=True)
class ChromaticAutoContrast(_ColorTransform):
    """In one crop in five, blends the colours with a copy that is stretched to the full range."""

    randomize_blend_factor: bool = True
    blend_factor: float = 0.5

    def change(self, color: np.ndarray, rng: Rng) -> np.ndarray:
        if rng.random() >= 0.2 or not (spans := np.ptp(color, axis=0)).all():
            return color
        blend = rng.random() if self.randomize_blend_factor else self.blend_factor
        return color + blend * ((color - color.min(axis=0)) / spans - color)


@dataclass(frozen=True)
class ChromaticTranslation(_ColorTransform):
    """Shifts each channel, by at most this share of its range."""

    trans_range_ratio: float = 0.1

    def change(self, color: np.ndarray, rng: Rng) -> np.ndarray:
        return color + self.trans_range_ratio * rng.uniform(-1, 1, 3)


@dataclass(frozen=True)
class ChromaticJitter(_ColorTransform):
    """Adds noise to each point's colour."""

    std: float = 0.01

    def change(self, color: np.ndarray, rng: Rng) -> np.ndarray:
        return color + rng.normal(0, self.std, color.shape)


@dataclass(frozen=True)
class HueSaturationTranslation(_ColorTransform):
    """Turns the hue by at most `hue_max` of a circle, and scales the saturation."""

    hue_max: float = 0.5
    saturation_max: float = 0.2

    def change(self, color: np.ndarray, rng: Rng) -> np.ndarray:
        hue, saturation, value = rgb_to_hsv(color.clip(0, 1)).T
        hue = (hue + self.hue_max * rng.uniform(-1, 1)) % 1
        saturation = (saturation * (1 + self.saturation_max * rng.uniform(-1, 1))).clip(0, 1)
        return np.asarray(hsv_to_rgb(np.column_stack([hue, saturation, value])))


@dataclass(frozen=True)
class RandomColorDrop(_ColorTransform):
    """With the chance `p`, makes a crop black."""

    p: float = 0.2

    def change(self, color: np.ndarray, rng: Rng) -> np.ndarray:
        return color * (rng.random() >= self.p)
