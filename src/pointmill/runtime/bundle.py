"""A bundle: a folder with a manifest, a graph and a probe. It holds no code and can be moved."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from pointmill import __version__
from pointmill.errors import ModelError, reading_path
from pointmill.runtime.limits import METADATA_BYTES, MIB, parse_json, read_bytes, read_npz
from pointmill.runtime.tensors import Arrays, Tensor
from pointmill.storage import atomic_file, checksum

FORMAT_VERSION = 1
MANIFEST, GRAPH, PROBE = "manifest.json", "model.onnx", "probe.npz"
WEIGHTS = "weights.npz"  # as trained, for fine-tuning; prediction does without them
RESTORE = "Copy the whole bundle again, or rebuild it with `pointmill export RUN --out DIR`."
BUILT_IN = Path(__file__).parents[1] / "models"

_UNPACKED_BYTES = {PROBE: 256 * MIB, WEIGHTS: 2048 * MIB}
_MOST_VALUES = 250_000  # a confusion matrix of 256 classes has 65,536


class Manifest(BaseModel):
    """The content of `manifest.json`.

    `task` names a task, which owns `spec` and versions it apart.
    """

    format: Literal["pointmill-bundle"] = "pointmill-bundle"
    format_version: int = FORMAT_VERSION
    made_by: str = f"pointmill {__version__}"
    task: str
    spec: dict[str, Any]
    metrics: dict[str, Any]
    inputs: list[Tensor] = Field(max_length=1000)
    outputs: list[Tensor] = Field(max_length=1000)
    probe_tolerance: float = Field(allow_inf_nan=False)
    probe_norm: Literal["max", "rms"] = "max"  # a flipped rounding moves single int8 outputs far
    probe_copies: int | None = None  # how many of the probe are as much work as a real input
    sha256: dict[str, str]


@dataclass(frozen=True)
class Bundle:
    """A bundle whose manifest has been read, and whose graph and probe match their checksums."""

    folder: Path
    manifest: Manifest
    digest: str  # of the manifest, and so of every file

    @classmethod
    def open(cls, path: Path) -> "Bundle":
        """Open a bundle, or the one in a run folder, and check that it is whole."""
        folder = find_bundle(path)
        if folder is None:
            cause = f"no {MANIFEST} here" if path.exists() else "no such model"
            raise ModelError(f"{path}: {cause}. Give a bundle, a run folder, or aerial.")
        with reading_path(folder):
            manifest, text = _read_manifest(folder / MANIFEST)
            for name in (GRAPH, PROBE):
                _check(folder / name, manifest)
        return cls(folder, manifest, hashlib.sha256(text).hexdigest())

    @property
    def graph(self) -> Path:
        return self.folder / GRAPH

    def probe(self) -> tuple[Arrays, Arrays]:
        """A small input, and the output that the trained network gave for it."""
        arrays, inputs, outputs = self._arrays(PROBE), self.manifest.inputs, self.manifest.outputs
        if set(arrays) != {tensor.name for tensor in inputs + outputs}:
            raise self.damaged("its inputs and outputs are not those of the probe")
        given = {tensor.name: arrays[tensor.name] for tensor in inputs}
        return given, {tensor.name: arrays[tensor.name] for tensor in outputs}

    def weights(self) -> Arrays:
        with reading_path(self.folder):
            _check(self.folder / WEIGHTS, self.manifest)
        return self._arrays(WEIGHTS)

    def _arrays(self, name: str) -> Arrays:
        try:
            with reading_path(path := self.folder / name):
                return read_npz(path, _UNPACKED_BYTES[name])
        except ValueError as error:
            raise ModelError(f"{path}: damaged ({error}). {RESTORE}") from None

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.folder / MANIFEST}: damaged ({cause}). {RESTORE}")


def find_bundle(path: Path) -> Path | None:
    """The bundle's folder for a path to it, to one of its files or to its run.

    A bare name that is no bundle or run on disk may be that of a built-in model.
    """
    folders = [path.parent if path.name in (MANIFEST, GRAPH) else path, path / "model"]
    is_run = (path / "checkpoints").exists()
    if len(path.parts) == 1 and not is_run:
        folders.append(BUILT_IN / path.name.lower())
    return next((folder for folder in folders if (folder / MANIFEST).is_file()), None)


def is_bundle(path: Path) -> bool:
    """Whether a path leads to a bundle, whole or not.

    Other tools have files named manifest.json too.
    """
    folder = find_bundle(path) or path
    manifest = folder / MANIFEST
    if (folder / PROBE).is_file():
        return manifest.is_file() or (folder / WEIGHTS).is_file()
    if not manifest.is_file():
        return False
    with manifest.open("rb") as stream:
        return b"pointmill" in stream.read(METADATA_BYTES)


def is_built_in(path: Path) -> bool:
    return (folder := find_bundle(path)) is not None and folder.parent == BUILT_IN


def seal_bundle(
    folder: Path,
    *,
    task: str,
    spec: dict[str, Any],
    metrics: dict[str, Any],
    inputs: Arrays,
    outputs: Arrays,
    signature: tuple[list[Tensor], list[Tensor]],
    weights: Arrays,
    tolerance: float,
    norm: Literal["max", "rms"],
    copies: int | None,
) -> None:
    """Add the probe, the weights and the manifest to a folder that holds the graph."""
    np.savez_compressed(folder / PROBE, allow_pickle=False, **inputs, **outputs)
    np.savez(folder / WEIGHTS, allow_pickle=False, **weights)
    manifest = Manifest(
        task=task,
        spec=spec,
        metrics=metrics,
        inputs=signature[0],
        outputs=signature[1],
        probe_norm=norm,
        probe_copies=copies,
        probe_tolerance=tolerance,
        sha256={name: checksum(folder / name) for name in (GRAPH, PROBE, WEIGHTS)},
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def add_metrics(bundle: Bundle, **metrics: Any) -> None:
    manifest = bundle.manifest.model_copy(update={"metrics": bundle.manifest.metrics | metrics})
    with atomic_file(bundle.folder / MANIFEST) as stream:
        stream.write(f"{manifest.model_dump_json(indent=2)}\n".encode())


def signature_of(one: Arrays, other: Arrays) -> list[Tensor]:
    """The names, shapes and types of tensors, from two examples.

    The first axes are free, and so are any in which the examples differ.
    """
    tensors = []
    for name, array in one.items():
        lengths = zip(array.shape[1:], other[name].shape[1:], strict=True)
        shape = None, *(length if length == again else None for length, again in lengths)
        tensors.append(Tensor(name, shape, str(array.dtype)))
    return tensors


def _read_manifest(path: Path) -> tuple[Manifest, bytes]:
    try:
        tree = parse_json(text := read_bytes(path, METADATA_BYTES), _MOST_VALUES)
        version = tree.get("format_version") if isinstance(tree, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ModelError(
                f"{path}: bundle format {version} is newer than this pointmill, which reads "
                f"up to {FORMAT_VERSION}. Upgrade pointmill."
            )
        return Manifest.model_validate(tree), text
    except ValidationError as error:
        raise ModelError(f"{path}: damaged ({first_fault(error)}). {RESTORE}") from None
    except ValueError as error:
        raise ModelError(f"{path}: damaged ({error}). {RESTORE}") from None


def first_fault(error: ValidationError) -> str:
    """The first of pydantic's errors, as `key: message`."""
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'top level'}: {fault['msg']}"


def _check(path: Path, manifest: Manifest) -> None:
    if not path.is_file():
        raise ModelError(f"{path}: missing from the bundle. {RESTORE}")
    if checksum(path) != manifest.sha256.get(path.name):
        raise ModelError(f"{path}: damaged (its checksum is wrong). {RESTORE}")
