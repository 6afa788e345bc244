"""What every pipeline has, after Open3D-ML's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.config.tree import Tree
from pointmill.errors import explaining_os_errors
from pointmill.loaders.ranks import Ranks
from pointmill.storage import WRITE_REMEDY
from pointmill.training.distributed import torch_device


class BasePipeline(ABC):
    """`model` and `dataset` are objects, or mappings that name them. Making one writes nothing."""

    def __init__(
        self,
        model: Any,
        dataset: Any = None,
        device: Any = "auto",
        distributed: bool = False,
        **settings: Any,
    ) -> None:
        self.model, self.dataset, self.distributed = model, dataset, distributed
        self.cfg = cfg = Tree.of(settings)
        launched = Ranks.current()
        self.rank: int = cfg.at("rank", launched.rank)
        self._ranks = replace(launched if distributed else Ranks(), rank=self.rank)
        self.device = torch_device(device, self._ranks)
        self.name: str = cfg.at("name", type(self).__name__)
        self.rng = np.random.default_rng([cfg.at("seed", 0), self.rank])
        self.summary = cfg.summary = cfg.at("summary", Tree())
        cfg.name, cfg.main_log_dir = self.name, cfg.at("main_log_dir", "./logs")
        named = f"{_name_of(model)}_{_name_of(dataset, getattr(dataset, 'name', None))}_torch"
        cfg.logs_dir = str(Path(cfg.at("logs_dir", Path(cfg.main_log_dir, named))))

    @abstractmethod
    def run_train(self) -> Any: ...

    @abstractmethod
    def run_test(self) -> Any: ...

    @abstractmethod
    def run_inference(self, data: Any) -> Any: ...

    def _runs(self) -> list[Path]:
        """The folders of earlier runs, oldest first."""
        return sorted(Path(self.cfg.logs_dir).glob("[0-9]" * 5))

    def _new_run(self) -> Path:
        """A folder that no other run has, even one that starts at the same moment."""
        last = max((int(folder.name) for folder in self._runs()), default=0)
        for number in count(last + 1):
            folder = Path(self.cfg.logs_dir, f"{number:05}")
            with explaining_os_errors(folder, "be written", WRITE_REMEDY):
                try:
                    if self.rank == 0:
                        folder.mkdir(parents=True)
                    break
                except FileExistsError:
                    continue
        return folder


def _name_of(thing: Any, own: str | None = None) -> str:
    if isinstance(thing, Mapping):
        return str(thing.get("name", ""))
    if thing is None or isinstance(thing, str | Path):
        return Path(thing or "").name
    return own or type(thing).__name__
