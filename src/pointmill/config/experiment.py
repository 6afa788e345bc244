"""Everything that decides a training run. A run saves it, with derived values filled in."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from pointmill.errors import PointmillError, reading_path
from pointmill.formats.source import Hints

CONFIG_SUFFIXES = (".yaml", ".yml")

_SECONDS = {"h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?|\.\d+)\s*(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower().replace(",", ".")
    if not re.fullmatch(f"(?:{_SPAN})+", text):
        raise ValueError("give a length of time with its unit, such as 90s, 5m or 1h30m")
    return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_SPAN, text))


Seconds = Annotated[PositiveFloat, BeforeValidator(_seconds)]
Share = Annotated[float, Field(ge=0, le=1)]
FieldUse = Literal["optional", "required", "unused"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class InputFields(Settings):
    """What the network sees beside coordinates. A file may lack an optional field."""

    intensity: FieldUse = "optional"
    returns: FieldUse = "optional"
    color: FieldUse = "unused"


class Data(Settings):
    path: str
    classes: dict[str, list[int]] | None = None  # from the data
    voxel_size: Annotated[float, Field(ge=0.01, le=20)] | None = None  # metres; from the density
    fields: InputFields = InputFields()
    label_field: str | None = None  # classification, or else one such as label
    units: str | None = None  # from each file's CRS
    columns: list[str] | None = None  # of files that do not name theirs

    @property
    def hints(self) -> Hints:
        return Hints.of(self.units, self.columns, self.label_field, labelled=True)


class Network(Settings):
    """`widths` and `blocks` have one entry per level; each level doubles the voxel size."""

    widths: tuple[PositiveInt, ...] = Field(default=(32, 48, 96, 128), min_length=1, max_length=6)
    blocks: tuple[PositiveInt, ...] = (1, 2, 2, 2)
    neighbours: int = Field(default=9, ge=2, le=64)
    head_width: PositiveInt = 32

    @model_validator(mode="after")
    def _one_entry_per_level(self) -> Self:
        if len(self.widths) != len(self.blocks):
            raise ValueError("give widths and blocks the same number of levels")
        return self


class Augmentation(Settings):
    thinning: Share = 0.1  # the least share of its points that a crop keeps
    scale: Share = 0.2  # the most that widths change
    tilt: NonNegativeFloat = 0.3  # the steepest gradient added
    brightness: NonNegativeFloat = 0.5  # spread of the offset, in doublings
    field_dropout: Share = 0.2  # the chance that a crop loses an optional field
    low_buildings: Share = 0.5  # the chance that a crop's buildings (code 6) sink
    rough_buildings: Share = 0.2  # the chance that they get range noise
    building_brightness: NonNegativeFloat = 0.7  # spread of their own offset, in doublings


class Training(Settings):
    time: Seconds | None = None
    steps: PositiveInt | None = None
    seed: NonNegativeInt = 0
    learning_rate: PositiveFloat = 0.012
    weight_decay: NonNegativeFloat = 0.05
    crops: int = Field(default=6, ge=2)  # per step
    crop_cells: PositiveInt = 2  # along the side of a crop; a cell is 16 voxels wide
    class_balance: Share = 0.7  # 1 centres crops on each class equally, 0 by its share of points
    consistency: NonNegativeFloat = 3.0  # weight of disagreement between two voxel grids
    augmentation: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.time and self.steps:
            raise ValueError("give either a time or a number of steps, not both")
        return self


class Experiment(Settings):
    format_version: Literal[1] = 1
    data: Data
    network: Network = Network()
    training: Training = Training()

    def override(self, settings: Mapping[str, object]) -> "Experiment":
        """A copy with the values at dotted keys, such as `training.seed`, replaced."""
        tree = self.model_dump()
        keys = _dotted_keys(self)
        for key, value in settings.items():
            if key not in keys:
                nearest = max(keys, key=lambda known: _likeness(key, known))
                raise PointmillError(f"Unknown setting {key!r}. Did you mean {nearest}?")
            *sections, name = key.split(".")
            node = tree
            for section in sections:
                node = node[section]
            node[name] = value
        return _validate(tree, "")

    @staticmethod
    def load(path: Path) -> "Experiment":
        with reading_path(path):
            text = path.read_bytes()
        try:
            return _validate(yaml.safe_load(text), f"{path}: ")
        except yaml.YAMLError as error:
            cause = " ".join(str(error).split())
            raise PointmillError(f"{path}: not valid YAML ({cause}). Correct that line.") from None

    def to_yaml(self) -> str:
        return yaml.safe_dump(
            self.model_dump(mode="json"),
            sort_keys=False,
            allow_unicode=True,
            default_flow_style=None,
        )


def parse_overrides(options: list[str]) -> dict[str, Any]:
    """From `KEY=VALUE` arguments, whose values are YAML."""
    settings = {}
    for option in options:
        key, equals, value = option.partition("=")
        if not equals:
            raise PointmillError(
                f"{option}: expected KEY=VALUE. Give one folder of data, then any settings."
            )
        try:
            settings[key.strip()] = yaml.safe_load(value)
        except yaml.YAMLError:
            raise PointmillError(f"{option}: the value is not YAML. Check its brackets.") from None
    return settings


def _validate(tree: object, owner: str) -> Experiment:
    try:
        return Experiment.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "settings"
        given = "" if isinstance(first["input"], dict) else f"={first['input']}"
        cause = first["msg"].removeprefix("Value error, ")
        raise PointmillError(f"{owner}{where}{given}: {cause}.") from None


def _dotted_keys(settings: Settings, prefix: str = "") -> list[str]:
    keys = []
    for name, value in settings:
        nested = isinstance(value, Settings)
        keys += _dotted_keys(value, f"{prefix}{name}.") if nested else [prefix + name]
    return keys


def _likeness(key: str, known: str) -> float:
    forms = (known, known.rpartition(".")[2])
    return max(difflib.SequenceMatcher(None, key.lower(), form).ratio() for form in forms)
