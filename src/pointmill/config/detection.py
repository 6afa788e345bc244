"""The settings of a detection run. Lengths are in metres, and angles in radians."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from pointmill.config.data import Data, listed
from pointmill.config.detector import DETECTORS, Detector
from pointmill.config.experiment import Experiment, Wrappers
from pointmill.config.limits import Metres
from pointmill.config.settings import Settings, Share, validate
from pointmill.config.training import Training


def _with_names(given: Any) -> Any:
    """`[Car, Tram]` for `{Car: [Car], Tram: [Tram]}`."""
    if isinstance(names := listed(given), list | tuple):
        return {str(name): [str(name)] for name in names}
    if not isinstance(given, Mapping):
        return given
    own = {name: listed(names or [name]) for name, names in given.items()}
    return {n: [*map(str, o)] if isinstance(o, list | tuple) else o for n, o in own.items()}


def _apart(classes: dict[str, list[str]]) -> dict[str, list[str]]:
    owners: dict[str, str] = {}
    for name, own in classes.items():
        for label in (name, *own):
            if owners.setdefault(label.casefold(), name) != name:
                raise ValueError(f"{label} is in both {owners[label.casefold()]} and {name}")
    return classes


def _rising(bounds: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in zip(bounds[:3], bounds[3:], strict=True)):
        raise ValueError("give the least x, y and z, then the greatest")
    return bounds


# For each class, the names that it has in the data.
BoxClasses = Annotated[
    dict[str, list[str]], Field(min_length=1), BeforeValidator(_with_names), AfterValidator(_apart)
]
Bounds = Annotated[tuple[float, ...], Field(min_length=6, max_length=6), AfterValidator(_rising)]
Shape = tuple[PositiveFloat, PositiveFloat, PositiveFloat, float]  # its size, and its centre's z


def class_numbers(names: np.ndarray, classes: Mapping[str, list[str]]) -> np.ndarray:
    """For names in the data, in any letter case; -1 for one that is in no class."""
    known = {
        label.casefold(): number
        for number, (name, own) in enumerate(classes.items())
        for label in (name, *own)
    }
    return np.array([known.get(name.casefold(), -1) for name in names.tolist()], np.int64)


class DetectionData(Data):
    classes: BoxClasses | None = None  # from the data
    ignored: list[str] | None = None  # the other names in the data
    range: Bounds | None = None  # where boxes are sought; from the data
    shapes: dict[str, Shape] = Field(default_factory=dict)  # the usual one of each class


def box_classes(given: Any) -> dict[str, list[str]]:
    """From any form that `data.classes` may take; empty if there are none."""
    return validate(DetectionData, {"classes": given or None}).classes or {}


_Pasted = Annotated[int, Field(ge=0, le=1000)]


class BoxAugmentation(Settings):
    paste: _Pasted | dict[str, _Pasted] = 12  # objects of each class to fill up to
    paste_points: PositiveInt = 5  # the fewest that an object needs to be pasted
    scatter: bool = True  # whether pasted objects move around and away from the sensor
    occlusion: Share = 0.3  # the chance that a pasted object loses a side or its lower part
    object_turn: NonNegativeFloat = 0.1  # the most
    object_shift: Metres = 0.0  # the spread
    object_scale: Share = 0.1  # the most that each side changes
    mirror: bool = True  # left and right
    reverse: bool = False  # front and back
    turn: NonNegativeFloat = 0.5  # the most
    scale: Share = 0.05  # the most
    shift: Metres = 0.2  # the spread
    thinning: Share = 0.7  # the least share of its points that a scan keeps
    brightness: NonNegativeFloat = 0.5  # spread of each object's offset, in doublings
    field_dropout: Share = 0.2  # the chance that a scan loses its intensity


NO_BOX_AUGMENTATION = dict.fromkeys(BoxAugmentation.model_fields, 0) | {
    "thinning": 1,
    "paste_points": 1,
}


class DetectionTraining(Training):
    crop: NonNegativeFloat = 30  # the side of a sample; 0 for the whole range
    augmentation: BoxAugmentation = BoxAugmentation()
    box_weight: PositiveFloat | None = None  # of the loss on boxes; the detector has its own
    # By class, the IoU below which an anchor is background, and that from which it is a match.
    matching: dict[str, tuple[Share, Share]] = Field(default_factory=dict)


class DetectionExperiment(Experiment):
    NETWORKS = tuple(DETECTORS)

    task: Literal["detection"] = "detection"
    data: DetectionData = DetectionData()
    data_wrapper: Wrappers = "DetectionWrapper"
    network: Detector = Detector.model_validate({})
    training: DetectionTraining = DetectionTraining()
