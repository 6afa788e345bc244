"""Checkpoint files. Loading one runs no code."""

import io
import pickle
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pointmill.errors import ModelError
from pointmill.storage import atomic_file

FORMAT_VERSION = 1

_FOREIGN = (
    "{}: this is not a pointmill checkpoint. If it is another tool's detector, make a run of it "
    "with `pointmill import CONFIG WEIGHTS --out RUN`."
)
_DAMAGE = (
    zipfile.BadZipFile,
    RuntimeError,
    KeyError,
    TypeError,
    ValueError,
    OSError,
    EOFError,
    zlib.error,
)


@dataclass(frozen=True)
class Checkpoint:
    """Weights, with all that is needed to export them or to resume training."""

    task: str
    spec: dict[str, Any]
    experiment: dict[str, Any]
    step: int
    metrics: dict[str, Any]
    weights: dict[str, torch.Tensor]
    training: dict[str, Any] = field(default_factory=dict)  # what the loop needs to go on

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
            with path.open("rb") as stream:
                if stream.read(1) == pickle.PROTO:  # as Paddle and older PyTorch save
                    raise ModelError(_FOREIGN.format(path))
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load skips the checksums
                    raise zipfile.BadZipFile
            content = dict(torch.load(path, map_location="cpu", weights_only=True))
            if "format_version" not in content:
                raise ModelError(_FOREIGN.format(path))
            if (version := content.pop("format_version")) > FORMAT_VERSION:
                raise ModelError(
                    f"{path}: checkpoint format {version} is newer than this pointmill, which "
                    f"reads up to {FORMAT_VERSION}. Upgrade pointmill."
                )
            return cls(**content)
        except pickle.UnpicklingError as error:  # it is intact, and has objects that ours lack
            raise ModelError(_FOREIGN.format(path)) from error
        except _DAMAGE as error:
            raise ModelError(
                f"{path}: damaged, or not a pointmill checkpoint. Copy it again, or use another."
            ) from error
