"""The metadata file that SageMaker Neo writes beside a compiled model."""

from pathlib import Path

from pointmill.errors import ModelError, reading_path
from pointmill.runtime.limits import METADATA_BYTES, parse_json, read_bytes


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
