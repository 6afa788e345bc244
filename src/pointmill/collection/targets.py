"""Where results go, and the guard that keeps them off the inputs."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from pointmill.addresses import Address, is_address
from pointmill.errors import PointmillError
from pointmill.outputs import RECORDS
from pointmill.storage import file_lock, remove_drafts, require_folder

PathLike = str | os.PathLike[str]


def require_output(out: PathLike, is_folder: bool = False) -> None:
    """Refuse an empty path, and a file in the place of a folder."""
    if not os.fspath(out):
        raise PointmillError("The output path is empty. Name a file or a folder.")
    if is_address(out):
        raise PointmillError(f"{Address.of(out)}: results go to a local file or folder. Name one.")
    if is_folder and (path := Path(out)).exists() and not path.is_dir():
        raise PointmillError(f"{path}: this is a file, not a folder. Choose another name.")


def names_folder(out: PathLike) -> bool:
    """Whether `out` is an existing folder, ends in a slash, or has no suffix."""
    require_output(out)
    path = Path(out)
    return path.is_dir() or os.fspath(out).endswith(("/", os.sep)) or not path.suffix[1:2].isalpha()


def plan_targets(
    inputs: Sequence[Path], out: PathLike, result_name: Callable[[Path], str]
) -> dict[Path, Path]:
    """The output of each input. Raises before any work if two would clash."""
    path = Path(out)
    if names_folder(out):
        require_output(out, is_folder=True)
        targets = {source: path / result_name(source) for source in inputs}
    elif len(inputs) == 1:
        targets = {inputs[0]: path}
    else:
        raise PointmillError(f"{path}: one file cannot take {len(inputs)} results. Name a folder.")

    claims = OutputGuard(inputs)
    for source, target in targets.items():
        claims.claim(source, target)
    return targets


def folder_of(out: PathLike) -> Path:
    """The folder that `out` names, or that holds the file which it names."""
    return Path(out) if names_folder(out) else Path(out).parent


def inputs_home(out: PathLike) -> Path:
    """The folder for what is fetched or prepared of the inputs of `out`."""
    return folder_of(out) / RECORDS / f"{'' if names_folder(out) else Path(out).name}.inputs"


@contextmanager
def reserving(out: PathLike, targets: Collection[Path]) -> Iterator[None]:
    """Keep other batches away from `out`, and clear away the drafts that killed ones left.

    A batch that writes nothing leaves nothing.
    """
    records = folder_of(out) / RECORDS
    new_folders = list(takewhile(lambda path: not path.exists(), [records, *records.parents]))
    require_folder(folder_of(out))
    lock = records / ("lock" if names_folder(out) else f"{Path(out).name}.lock")
    refusal = f"{out}: another pointmill is writing there. Wait for it, or write elsewhere."

    def tidy() -> None:
        with suppress(OSError):
            if all(path == lock for path in records.iterdir()):
                lock.unlink(missing_ok=True)
                for folder in new_folders:
                    folder.rmdir()

    with ExitStack() as stack:
        if os.name == "nt":  # where a lock cannot be removed while anyone holds it
            stack.callback(tidy)
        stack.enter_context(file_lock(lock, refusal))
        stack.callback(tidy)
        stack.callback(remove_drafts, *targets)  # of workers that died
        remove_drafts(*targets)
        yield


class OutputGuard:
    """Keeps each result off the inputs, under any name or link, and off the other results."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self._inputs = set(map(_identity, inputs)) - {None}
        self._owners: dict[str, Path | str] = {}

    def protect(self, path: Path) -> None:
        """Count one more file among the inputs."""
        self._inputs |= {_identity(path)} - {None}

    def claim(self, owner: Path | str, target: Path) -> None:
        if _identity(target) in self._inputs:
            raise PointmillError(f"{target}: the result would overwrite an input. Write elsewhere.")
        real_path = os.path.realpath(target).casefold()  # many disks ignore letter case
        other = self._owners.setdefault(real_path, owner)
        if other != owner:
            raise PointmillError(
                f"{other} and {owner} would both be written to {target}. "
                "Rename one, or write them to separate folders."
            )


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
