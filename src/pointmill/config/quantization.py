"""The settings of int8 quantisation."""

from typing import Literal

from pydantic import Field, NonNegativeFloat

from pointmill.config.settings import Settings, Share

LayerKind = Literal["Linear", "Conv2D", "Conv2DTranspose"]


class Rounding(Settings):
    """How weights and activations are rounded to integers.

    Without VNNI, x86 adds pairs of products in 16 bits, which only 7-bit weights cannot overflow.
    """

    weight_bits: int = Field(default=7, ge=4, le=8)
    per_channel: bool = True
    symmetric: bool = False  # whether activations that can be negative reach as far each way
    moving_rate: Share = 1.0  # the fraction of an activation's range that a step of training keeps


class Quantization(Rounding):
    """The settings of post-training quantisation (PTQ) and quantisation-aware training (QAT)."""

    mode: Literal["ptq", "qat"] = "ptq"
    layers: list[LayerKind] = Field(default=["Linear", "Conv2D", "Conv2DTranspose"], min_length=1)
    batches: int = Field(default=8, ge=1, le=4096)  # to calibrate on
    tolerance: NonNegativeFloat = 0.03  # of the discrepancy that the int8 layers add up to


class Int8(Rounding):
    """The rounding and the int8 layers of a quantised network, as its spec records them."""

    layers: tuple[str, ...]
