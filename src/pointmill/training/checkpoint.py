"""Weights with all that is needed to make a bundle of them. Loading one runs no code."""

import io
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pointmill.errors import ModelError
from pointmill.storage import atomic_file

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    task: str
    spec: dict[str, Any]
    experiment: dict[str, Any]
    step: int
    metrics: dict[str, Any]
    weights: dict[str, torch.Tensor]

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
        torch.save({"format_version": FORMAT_VERSION, **vars(self)}, buffer)
        with atomic_file(path) as stream:
            stream.write(buffer.getbuffer())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        if not path.is_file():
            raise ModelError(f"{path}: no such checkpoint. Give a run made by `pointmill train`.")
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load skips the checksums
                    raise zipfile.BadZipFile
            content = dict(torch.load(path, map_location="cpu", weights_only=True))
            if (version := content.pop("format_version")) > FORMAT_VERSION:
                raise ModelError(
                    f"{path}: checkpoint format {version} is newer than this pointmill, which "
                    f"reads up to {FORMAT_VERSION}. Upgrade pointmill."
                )
            return cls(**content)
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError, TypeError) as e:
            raise ModelError(
                f"{path}: damaged, or not a pointmill checkpoint. "
                "Name another one from the run with --checkpoint."
            ) from e
