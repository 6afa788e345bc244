"""Upper limits on settings, so that a mistyped size is refused at once."""

from typing import Annotated

from pydantic import Field

MOST_WIDTH = 8192
MOST_BLOCKS = 256
MOST_WEIGHTS = 500_000_000  # an ONNX file holds 2 GiB
MOST_EPOCH_SAMPLES = 50_000_000

Batch = Annotated[int, Field(ge=1, le=4096)]
Width = Annotated[int, Field(ge=1, le=MOST_WIDTH)]
Length = Annotated[int, Field(ge=1, le=10**12)]  # in steps or epochs
Metres = Annotated[float, Field(ge=0, le=1000)]  # of a random shift
