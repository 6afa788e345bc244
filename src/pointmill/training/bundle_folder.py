"""Putting a bundle into a folder, without losing anything of the user's."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from pointmill.errors import OverwriteError, reading_path
from pointmill.outputs import Output
from pointmill.runtime.bundle import GRAPH, MANIFEST, PROBE, WEIGHTS, Manifest
from pointmill.storage import checksum, require_folder

BUNDLE_FILES = (GRAPH, PROBE, WEIGHTS, MANIFEST)


def require_replaceable(folder: Path, overwrite: bool, remedy: str) -> None:
    """Raise unless a new bundle would replace nothing but an intact one, or may `overwrite`."""
    require_folder(folder)
    present = [folder / name for name in BUNDLE_FILES if (folder / name).exists()]
    if odd := [path for path in present if not path.is_file()]:
        raise OverwriteError(f"{odd[0]}: this is not a regular file. Choose another --out.")
    if not overwrite and (changed := _first_changed(folder, present)):
        raise OverwriteError(
            f"{changed} is left as it is, since it was changed or is not from pointmill. {remedy}"
        )


def record_manifest(folder: Path) -> None:
    """Record the manifest as pointmill's own. It has the checksums of the other files itself."""
    output = _claim_manifest(folder, overwrite=True)
    with suppress(FileNotFoundError):
        text = output.path.read_bytes()
        with output.open() as stream:
            stream.write(text)


def _first_changed(folder: Path, present: list[Path]) -> Path | None:
    if folder / MANIFEST not in present:
        return next(iter(present), None)
    try:
        with reading_path(folder):
            stated = Manifest.model_validate_json((folder / MANIFEST).read_bytes()).sha256
        # A bundle that was moved here has no record, and is judged by its checksums alone.
        record = _claim_manifest(folder, overwrite=True).record
        _claim_manifest(folder, overwrite=not (record and record.exists()))
    except (ValidationError, OverwriteError):
        return folder / MANIFEST
    others = (path for path in present if path.name != MANIFEST)
    return next((path for path in others if checksum(path) != stated.get(path.name)), None)


def _claim_manifest(folder: Path, overwrite: bool) -> Output:
    """Claim the manifest as an output.

    The record is kept beside the bundle, so that the bundle has only its own files.
    """
    folder = folder.resolve()
    return Output.claim(folder / MANIFEST, overwrite=overwrite, folder=folder.parent)
