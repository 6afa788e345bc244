"""Telling the format of a model from its files, without loading any of them."""

import mmap
import re
import struct
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from pointmill.errors import ModelError, reading_path
from pointmill.runtime.limits import METADATA_BYTES, parse_json, read_bytes


class Format(StrEnum):
    """A format of model files.

    In a folder that has a model in several forms, the first of these is preferred.
    """

    PADDLE_JSON = "Paddle JSON"
    PADDLE = "Paddle"
    ONNX = "ONNX"
    OPENVINO = "OpenVINO IR"
    SAVED_MODEL = "SavedModel"
    TFLITE = "TFLite"
    XGBOOST = "XGBoost"
    LIGHTGBM = "LightGBM"
    TVM_GRAPH = "TVM graph"
    TVM_RELAX = "TVM Relax"
    COMPILED_TREES = "compiled tree"


PADDLE_FORMATS = (Format.PADDLE_JSON, Format.PADDLE)
TREE_FORMATS = (Format.XGBOOST, Format.LIGHTGBM, Format.COMPILED_TREES)
COMPILED_FORMATS = (Format.TVM_GRAPH, Format.TVM_RELAX, Format.COMPILED_TREES)

_LIBRARIES = (".so", ".dylib", ".dll")
_BY_SUFFIX = {".onnx": Format.ONNX, ".pdmodel": Format.PADDLE, ".tflite": Format.TFLITE}
_BY_START = {
    rb'\s*\{\s*"base_code"\s*:\s*\{[^}]*"pir"': Format.PADDLE_JSON,
    rb'\s*\{\s*"(?:nodes"\s*:\s*\[\s*\{\s*"(?:op|attrs|inputs|name)|arg_nodes)"': Format.TVM_GRAPH,
    rb"<\?xml[^>]*>\s*<net ": Format.OPENVINO,
    rb"tree\r?\n": Format.LIGHTGBM,
    rb'\s*\{\s*"learner"': Format.XGBOOST,  # JSON
    rb"\{L\0+\x07learner": Format.XGBOOST,  # UBJSON
    rb".{136,200}\0(?:gbtree|dart)": Format.XGBOOST,  # legacy binary: its booster follows a header
}
_BY_SYMBOL = {b"relax.VMExecutable": Format.TVM_RELAX, b"get_num_feature": Format.COMPILED_TREES}
_WEIGHTS = {
    Format.PADDLE: ".pdiparams",
    Format.PADDLE_JSON: ".pdiparams",
    Format.OPENVINO: ".bin",
    Format.TVM_GRAPH: ".params",
}
_ELF_MARK = b"\x7fELF\2\1"  # 64 bits, little-endian
_ELF_HEADER = struct.Struct("<6s34xQ10xHH")  # the mark; the offset, size and count of its sections
_PARTS = {*_WEIGHTS.values(), *_LIBRARIES}


@dataclass(frozen=True)
class Form:
    """A model in one format, with its files."""

    format: Format
    file: Path  # the graph
    params: Path | None = None  # the weights, where they have a file of their own
    library: Path | None = None  # the kernels of a TVM graph

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.file, self.params, self.library) if path]


def forms_in(folder: Path) -> list[Form]:
    """The forms of the one model that lies directly in a folder, if any does."""
    matches = {path: format for path in _files(folder) if (format := format_of(path))}
    if len({path.stem for path in matches}) > 1:
        names = ", ".join(path.name for path in matches)
        raise ModelError(f"{folder}: there are several models here ({names}). Name one file.")
    forms = [_complete(format, path) for path, format in matches.items()]
    return sorted(forms, key=lambda form: list(Format).index(form.format))


def forms_of(file: Path) -> list[Form]:
    """The forms of a graph file, or of the graph that a file of weights or kernels lies beside."""
    if format := format_of(file):
        return [_complete(format, file)]
    if file.suffix.lower() not in _PARTS:
        return []
    graphs = [(format_of(path), path) for path in _files(file.parent)]
    forms = [_complete(format, path) for format, path in graphs if format in _WEIGHTS]
    return [form for form in forms if file in form.files]


def format_of(path: Path) -> Format | None:
    """The format of a file by its name or content, or None if it is no model's graph."""
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        return Format.SAVED_MODEL
    if path.suffix.lower() in _BY_SUFFIX:
        return _BY_SUFFIX[path.suffix.lower()]
    with reading_path(path), path.open("rb") as stream:
        start = stream.read(512)
        if start and _is_library(path):
            _require_whole(path, start)
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return next((f for mark, f in _BY_SYMBOL.items() if content.find(mark) >= 0), None)
    return next((f for mark, f in _BY_START.items() if re.match(mark, start, re.DOTALL)), None)


def _files(folder: Path) -> list[Path]:
    """The files of a folder, without DLR's own library, which SageMaker Neo puts there."""
    with reading_path(folder):
        paths = sorted(path for path in folder.iterdir() if path.is_file())
    return [path for path in paths if not path.name.startswith((".", "libdlr."))]


def _is_library(path: Path) -> bool:
    return path.suffix.lower() in _LIBRARIES and not path.name.startswith("libdlr.")


def _require_whole(library: Path, start: bytes) -> None:
    """Refuse a library that is cut short, since loading it would kill the process.

    An ELF file ends with its sections.
    """
    mark, offset, size, count = _ELF_HEADER.unpack_from(start.ljust(_ELF_HEADER.size, b"\xff"))
    if mark == _ELF_MARK and library.stat().st_size < offset + size * count:
        raise ModelError(f"{library}: the library is cut short. Copy it again.")


def _complete(format: Format, graph: Path) -> Form:
    if format not in _WEIGHTS:
        return Form(format, graph)
    params = _beside(graph, (_WEIGHTS[format],))
    library = _beside(graph, _LIBRARIES) if format is Format.TVM_GRAPH else None
    return Form(format, graph, params, library)


def _beside(graph: Path, suffixes: tuple[str, ...]) -> Path:
    """The file with one of the suffixes that has the graph's name, or else the only one."""
    matches = [path for path in _files(graph.parent) if path.suffix.lower() in suffixes]
    matches = [path for path in matches if path.stem == graph.stem] or matches
    if len(matches) != 1:
        wanted = graph.with_suffix(suffixes[0]).name
        raise ModelError(f"{graph}: {wanted} is missing beside it. Copy the model's whole folder.")
    return matches[0]


# The metadata file that SageMaker Neo writes beside a compiled model.


def output_names(folder: Path, count: int) -> list[str] | None:
    """The names of a model's outputs from its `*.meta` file, since compiling drops them."""
    path = next((p for p in sorted(folder.glob("*.meta")) if _is_plain_file(p)), None)
    if path is None:
        return None
    try:
        with reading_path(path):
            tree = parse_json(read_bytes(path, METADATA_BYTES))
        names = [output["name"] for output in tree["Model"]["Outputs"]]
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(
            f"{path}: not Neo's metadata, which has Model.Outputs with a name for each "
            f"({error}). Copy it again, or remove it."
        ) from None
    if not all(names):
        return None
    if len(set(map(str, names))) != count:
        raise ModelError(
            f"{path}: it names {len(names)} outputs, and the model has {count}. "
            "Copy the model's own, or remove it."
        )
    return list(map(str, names))


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.name.startswith(".")
