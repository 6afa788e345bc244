"""Which network, and how large."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pointmill.config.limits import MOST_BLOCKS, MOST_WIDTH, Width
from pointmill.config.settings import Settings

# For each network, its sizes by name. The first is the default.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "DeLA": {
        "small": {"widths": [32, 48, 96, 128], "blocks": [1, 2, 2, 2], "neighbours": 9},
        "deep": {"widths": [32, 48, 96, 128, 128], "blocks": [1, 1, 2, 2, 1], "neighbours": 9},
        "base": {"widths": [48, 96, 192, 256], "blocks": [2, 2, 4, 2], "neighbours": 16},
        "large": {"widths": [64, 128, 256, 512], "blocks": [4, 4, 8, 4], "neighbours": 24},
    },
    "RandLANet": {"base": {"widths": [16, 64, 128, 256], "neighbours": 16}},
}
_SAMPLES_AT_RANDOM = {"RandLANet"}
_USUAL_RATIO = 4


def with_preset(given: Mapping[str, Any], presets: Mapping[str, Any]) -> dict[str, Any]:
    name = given.get("name", next(iter(presets)))
    if not isinstance(name, str) or name not in presets:
        raise ValueError(f"there is no network {name}; use one of {', '.join(presets)}")
    preset = str(given.get("preset") or next(iter(presets[name])))
    if preset not in presets[name]:
        raise ValueError(f"{name} has no preset {preset}; use {', '.join(presets[name])}")
    return {"name": name, **presets[name][preset], **given, "preset": None}


class Network(Settings):
    """The lists have one entry per level.

    Each level doubles the voxel size or, with `subsampling`, keeps one point in so many.
    """

    name: str = "DeLA"
    widths: tuple[Annotated[int, Field(ge=2, le=MOST_WIDTH)], ...] = Field(
        min_length=1, max_length=6
    )
    blocks: tuple[Annotated[int, Field(ge=1, le=MOST_BLOCKS)], ...]
    subsampling: tuple[Annotated[int, Field(ge=1, le=1024)], ...] | None = None
    neighbours: int = Field(ge=2, le=64)
    head_width: Width = 32
    preset: None = Field(default=None, exclude=True)  # stands for the values that it fills in

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        widths = (filled := with_preset(given, PRESETS))["widths"]
        if filled["name"] in _SAMPLES_AT_RANDOM and isinstance(widths, list | tuple):
            filled = {
                "blocks": [1] * len(widths),
                "subsampling": [_USUAL_RATIO] * len(widths),
                **filled,
            }
        return filled

    @model_validator(mode="after")
    def _one_entry_per_level(self) -> Self:
        if (self.subsampling is None) == (self.name in _SAMPLES_AT_RANDOM):
            raise ValueError(f"subsampling goes with {', '.join(_SAMPLES_AT_RANDOM)} alone")
        if {len(self.blocks), len(self.subsampling or self.widths)} != {len(self.widths)}:
            raise ValueError("give widths, blocks and any subsampling the same number of levels")
        return self


DEFAULT_NETWORK = Network.model_validate({})
