"""Which detector, and how large."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pointmill.config.limits import MOST_BLOCKS, MOST_WIDTH, Width
from pointmill.config.network import with_preset
from pointmill.config.settings import Settings, Share

_LONGEST_PERIOD = 1024
_Blocks = Annotated[int, Field(ge=0, le=MOST_BLOCKS)]
_Stride = Annotated[int, Field(ge=1, le=64)]
_Boxes = Annotated[int, Field(ge=1, le=1_000_000)]

_CPU = {
    "pillar_size": 0.32,
    "pillar_points": 8,
    "encoder": [32],
    "widths": [32, 64, 96],
    "blocks": [2, 2, 2],
    "strides": [2, 2, 2],
    "neck": [32, 32, 32],
    "head_width": 48,
    "refinements": 2,
    "most_boxes": 64,
    "score_threshold": 0.5,
}
_PUBLISHED = {
    "pillar_size": 0.16,
    "pillar_points": 32,
    "encoder": [64],
    "widths": [64, 128, 256],
    "blocks": [3, 5, 5],
    "strides": [2, 2, 2],
    "neck": [128, 128, 128],
}
_CENTRE_HEAD = {"encoder": [64, 64], "strides": [1, 2, 2], "head_width": 64, "branches": True}

# For each detector, its sizes by name. The first is the default.
DETECTORS: dict[str, dict[str, dict[str, Any]]] = {
    "CenterPoint": {"cpu": _CPU, "published": _PUBLISHED | _CENTRE_HEAD},
    "PointPillars": {"cpu": _CPU, "published": _PUBLISHED},
}


class Detector(Settings):
    """`widths`, `blocks`, `strides` and `neck` have one entry for each level of the backbone."""

    name: str = "CenterPoint"
    pillar_size: Annotated[float, Field(ge=0.02, le=10)]  # metres
    pillar_points: int = Field(ge=1, le=1024)
    encoder: tuple[Annotated[int, Field(ge=2, le=MOST_WIDTH)], ...] = Field(
        min_length=1, max_length=16
    )
    widths: tuple[Width, ...] = Field(min_length=1, max_length=6)
    blocks: tuple[_Blocks, ...]  # convolutions after the one that strides
    strides: tuple[_Stride, ...]
    neck: tuple[Width, ...]
    output_stride: _Stride = 2  # pillars along the side of a cell of the head
    head_width: int = Field(default=0, ge=0, le=MOST_WIDTH)  # of a convolution before the outputs
    branches: bool = False  # whether each part of a centre's box has convolutions of its own
    refinements: Annotated[int, Field(ge=0, le=5)] = 0  # passes of the second stage
    candidates: _Boxes = 1000  # the best boxes that enter suppression
    nms_iou: Share = 0.1
    most_boxes: _Boxes = 300
    score_threshold: Share = 0.3  # of what `predict` gives
    preset: None = Field(default=None, exclude=True)  # stands for the values that it fills in

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        return with_preset(given, DETECTORS) if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if {len(self.blocks), len(self.strides), len(self.neck)} != {len(self.widths)}:
            raise ValueError("give widths, blocks, strides and neck the same number of levels")
        if any(max(s, self.output_stride) % min(s, self.output_stride) for s in self.scales):
            raise ValueError("each level's stride must divide output_stride, or be a multiple")
        if self.period > _LONGEST_PERIOD:
            raise ValueError(f"the strides must multiply to at most {_LONGEST_PERIOD}")
        return self

    @property
    def scales(self) -> list[int]:
        """The pillars along the side of a cell, at each level."""
        return [math.prod(self.strides[: level + 1]) for level in range(len(self.strides))]

    @property
    def period(self) -> int:
        """What the sides of a grid must be a multiple of."""
        return math.lcm(self.scales[-1], self.output_stride)
