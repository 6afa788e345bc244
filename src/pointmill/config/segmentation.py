"""The settings of a segmentation run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pointmill.config.classes import Classes
from pointmill.config.data import Codes, Data, listed
from pointmill.config.experiment import Experiment, Wrappers
from pointmill.config.limits import Metres
from pointmill.config.network import DEFAULT_NETWORK, PRESETS, Network
from pointmill.config.settings import Settings, Share
from pointmill.config.training import Training

FieldUse = Literal["optional", "required", "unused"]


def _checked(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    return Classes.of({name: _numbers(listed(codes)) for name, codes in given.items()}).as_dict()


def _numbers(codes: Any) -> Any:
    if not isinstance(codes, list):
        return codes
    return [int(code) if isinstance(code, str) and code.isdecimal() else code for code in codes]


class InputFields(Settings):
    """What the network sees beside the shape of the cloud. A file may lack an optional field."""

    intensity: FieldUse = "optional"
    returns: FieldUse = "optional"
    color: FieldUse = "unused"
    viewpoint: FieldUse = "unused"  # range and height from a sensor at the origin


class SegmentationData(Data):
    classes: Annotated[dict[str, Codes], BeforeValidator(_checked)] | None = None  # from the data
    sensor: Literal["aerial", "spinning"] = "aerial"
    density: PositiveFloat | None = None  # points per square metre; from the data
    voxel_size: Annotated[float, Field(ge=0.01, le=20)] | None = None  # metres; from the density
    scales: int = Field(default=1, ge=1, le=4)  # voxel sizes, each twice the last
    fields: InputFields = InputFields()


class Augmentation(Settings):
    thinning: Share = 0.1  # the least share of its points that a crop keeps
    rotate: bool = True
    mirror: bool = True
    scale: Share = 0.2  # the most that widths change
    tilt: float = Field(default=0.3, ge=0, le=100)  # the steepest gradient added
    jitter: Metres = 0  # spread of the noise on each coordinate, in metres
    brightness: NonNegativeFloat = 0.5  # spread of the offset, in doublings
    mixed_sensors: Share = 0.0  # the chance that some points get another scale of brightness
    field_dropout: Share = 0.2  # the chance that a crop loses an optional field
    low_buildings: Share = 0.5  # the chance that a crop's buildings (code 6) sink
    rough_buildings: Share = 0.2  # the chance that they get range noise
    building_brightness: NonNegativeFloat = 0.7  # spread of their own offset, in doublings


NO_AUGMENTATION = dict.fromkeys(Augmentation.model_fields, 0) | {"thinning": 1}


class SegmentationTraining(Training):
    crop_cells: int = Field(default=2, ge=1, le=4096)  # along a side; a cell is 16 voxels wide
    crop_points: int | None = Field(default=None, ge=1, le=10**8)  # only so many, from the middle
    scored_points: PositiveInt = 3000  # per crop; neighbouring points teach much the same
    # In an epoch; by default, enough to cover it.
    crops_per_file: int | None = Field(default=None, ge=1, le=10**7)
    class_balance: Share = 0.7  # 1 centres crops on each class equally, 0 by its share of points
    augmentation: Augmentation = Augmentation()
    class_weights: list[PositiveFloat] | None = None  # in the cross-entropy
    soft_iou: NonNegativeFloat = 1.0  # the weight of that loss
    consistency: NonNegativeFloat = 3.0  # the weight of disagreement between two voxel grids


class SegmentationExperiment(Experiment):
    NETWORKS = tuple(PRESETS)

    task: Literal["segmentation"] = "segmentation"
    data: SegmentationData = SegmentationData()
    data_wrapper: Wrappers = "SegmentationWrapper"
    network: Network = DEFAULT_NETWORK
    training: SegmentationTraining = SegmentationTraining()
