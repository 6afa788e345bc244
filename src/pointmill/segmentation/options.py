"""The settings of a classifier: what it reads, and what its results hold."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pointmill.collection.codes import Codes
from pointmill.collection.cutting.styles import parse_format
from pointmill.collection.water.choice import WaterChoice
from pointmill.config.classes import Classes
from pointmill.errors import FormatError
from pointmill.formats.source import ReadOptions
from pointmill.formats.table import RESULT_FORMATS, converted_name, result_name
from pointmill.outputs import Output
from pointmill.segmentation import heights
from pointmill.segmentation.correcting import read_fixes
from pointmill.segmentation.instances import instance_classes
from pointmill.segmentation.keeping import Keep

if TYPE_CHECKING:
    from pointmill.formats.fixes import Fixes


@dataclass(frozen=True)
class Options:
    """The settings of a classifier, without its model: small enough to send to a worker."""

    engine: str = "auto"
    device: str | None = None
    threads: int | None = None
    tile_size: float | None = None
    keep: Keep = field(default_factory=Keep)
    hints: ReadOptions = field(default_factory=ReadOptions)
    confidence: bool = False
    height: bool = False
    normalize: bool = False  # whether z becomes the height
    vegetation_limits: tuple[float, float] | None = None
    reference_ground: tuple[int, ...] = ()  # the input's codes for ground, to compare terrain with
    instances: tuple[int, ...] = ()  # the indices of the classes whose objects get numbers
    scores_instances: bool = False  # whether to compare those with the input's own
    is_checked: bool = True  # whether a cloud that is unlike a survey gets a refusal or a warning
    most_blocks: float = math.inf  # of the raster, whose memory grows with the area
    format: str | None = None  # one of `RESULT_FORMATS`, if not that of each input
    fixes: "Fixes | None" = None
    water: WaterChoice = field(default_factory=WaterChoice)  # for the terrain
    codes: Codes = field(default_factory=Codes)  # what a producer's own mean, for the terrain

    @classmethod
    def of(
        cls,
        scheme: Classes,
        hints: ReadOptions,
        *,
        keep: str | Iterable[int] | None = None,
        confidence: bool = False,
        height: bool = False,
        split_vegetation: bool | str | Sequence[float] = False,
        instances: str | Iterable[str | int] | None = None,
        format: str | None = None,
        fixes: str | os.PathLike[str] | None = None,
        water: str | os.PathLike[str] | None = None,
        normalize: bool = False,
    ) -> "Options":
        """Parse the options of `predict` that say what a result holds."""
        return cls(
            keep=Keep.of(keep),
            hints=hints,
            confidence=confidence,
            height=height,
            normalize=normalize,
            vegetation_limits=heights.vegetation_limits(split_vegetation),
            instances=instance_classes(instances, scheme),
            format=parse_format(format),
            fixes=None if fixes is None else read_fixes(Path(fixes), scheme),
            water=WaterChoice.of(water),
        )

    def result_name(self, path: Path) -> str:
        """The path that a file's result has within a folder."""
        return converted_name(path, self.format) if self.format else result_name(path)

    def formatted(self, output: Output) -> Output:
        """The output in the format that was asked for, which its name must not contradict."""
        if self.format and output.suffix != Path(f"a{RESULT_FORMATS[self.format]}").suffix:
            raise FormatError(
                f"{output}: this is no name for {self.format}. End it in "
                f"{RESULT_FORMATS[self.format]}, or leave out --format."
            )
        return replace(output, copc=self.format == "copc")
