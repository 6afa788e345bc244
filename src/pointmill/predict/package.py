"""A model with the settings that say what its inputs and outputs mean."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pointmill.config.documents import read_yaml
from pointmill.config.tree import Tree
from pointmill.errors import ModelError
from pointmill.predict.registry import FORECASTS, IMAGES, PREDICTOR_REGISTRY
from pointmill.predict.targets import PathLike
from pointmill.runtime.artifact import Artifact

CONFIG = "inference.yml"


@dataclass(frozen=True)
class Package:
    """A bundle, or a PaddleX folder with its `inference.yml`."""

    artifact: Artifact
    config: Tree
    owner: str  # of the config, for messages

    @classmethod
    def open(cls, path: PathLike, config: Any = None) -> "Package":
        """`config` stands in for the file, as a mapping or as the path of another."""
        artifact = Artifact.open(Path(path))
        if config is None and (artifact.folder / CONFIG).is_file():
            config = artifact.folder / CONFIG
        if not isinstance(config, str | os.PathLike):
            return cls(artifact, Tree.of({} if config is None else config), "config")
        document = read_yaml(file := Path(config))
        if not isinstance(document, dict):
            raise ModelError(f"{file}: it is not a mapping. Copy the model's own {CONFIG} again.")
        return cls(artifact, Tree.of(document), str(file))

    @property
    def task(self) -> str | None:
        """PaddleX keeps a table of model names. We go by what the config asks for."""
        if self.artifact.bundle:
            return self.artifact.bundle.manifest.task
        config, name = self.config, str(self.config.at("Global.model_name", ""))
        if task := config.at("Global.task"):
            return str(task)
        if name and name in PREDICTOR_REGISTRY:
            return name
        if isinstance(steps := config.at("PostProcess"), dict) and "Topk" in steps:
            return IMAGES
        anomalies_or_classes = name.lower().endswith(("_ad", "_cls"))
        return FORECASTS if "info_params" in config and not anomalies_or_classes else None

    def require_task(self) -> str:
        path, known = self.artifact.path, ", ".join(PREDICTOR_REGISTRY.names())
        if (task := self.task) in PREDICTOR_REGISTRY:
            return str(task)
        if task:
            raise ModelError(
                f"{path}: its task, {task!r}, is not one of {known}. "
                "Upgrade pointmill, or install the package that adds it."
            )
        self.artifact.require_forms()
        cause = f"there is no {CONFIG} to say what its inputs mean"
        if self.config:
            name = self.config.at("Global.model_name", "its model")
            cause = f"{name} is not for a task that pointmill has ({known})"
        raise ModelError(f"{path}: {cause}. To run it on arrays, use pointmill.runtime.Model.")
