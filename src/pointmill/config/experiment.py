"""Everything that decides a training run. A run saves it, with derived values filled in."""

from typing import ClassVar, Literal

from pydantic import Field, field_validator

from pointmill.config.data import Data
from pointmill.config.limits import Batch
from pointmill.config.quantization import Quantization
from pointmill.config.settings import Settings
from pointmill.config.training import Training

FORMAT_VERSION = 1
DEFAULT_TIME = 300

Wrappers = str | dict[Literal["warmup", "pretrain", "train", "val", "test"], str]


class Loading(Settings):
    """The `dataloader` section."""

    batchsize: Batch = 6  # samples in a step, for each process
    batchsize_eval: Batch | None = None
    num_workers: int = Field(default=0, ge=0, le=256)  # with none, threads make the crops


class Experiment(Settings):
    """The typed settings of a run.

    Each task has its own subclass, with more settings in `data`, `network` and `training`.
    """

    NETWORKS: ClassVar[tuple[str, ...]]

    format_version: int = FORMAT_VERSION
    task: str
    data: Data = Data()
    data_wrapper: Wrappers
    dataloader: Loading = Loading()
    network: Settings
    training: Training = Training()
    quantization: Quantization | None = None  # of the model that training starts from

    @field_validator("format_version")
    @classmethod
    def _not_from_the_future(cls, version: int) -> int:
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"this pointmill reads configs up to {FORMAT_VERSION}; upgrade it")
        return version
