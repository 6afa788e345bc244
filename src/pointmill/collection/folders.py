"""Folders with a result for each input, which must agree with their mosaic after any rerun."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pointmill.addresses import full_path
from pointmill.collection.cache import Receipt
from pointmill.collection.catalog import Catalog
from pointmill.collection.frame import Frame
from pointmill.errors import OverwriteError, PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import some_names
from pointmill.formats.table import converted_name, is_copc_name
from pointmill.outputs import RECORDS, untouched_checksum
from pointmill.progress import counted, log, notice


@dataclass(frozen=True)
class TileFolder:
    path: Path
    home: Path  # which has the receipts: the folder itself, or one above it
    delivery: Path | None = None  # whose records take what is moved aside, if not those of `home`

    def results(self) -> list[Path]:
        return sorted(own for own in self.path.glob("*") if own.suffix in (".tif", ".laz", ".las"))

    def is_ours(self, result: Path) -> bool:
        record = self.home / RECORDS / f"{result.relative_to(self.home)}.sha256"
        return untouched_checksum(result, record) is not None

    def keep_only(self, current: Collection[Path]) -> None:
        """Move the other results aside. None is deleted, as its input may be gone for good."""
        others = sorted({*self.results()} - {*current})
        self.move_aside(others, "Each is of a file that is gone, has failed or has a new result.")
        foreign = list(filter(Path.exists, others))
        if foreign:
            log.warning(
                "Left %s in %s, though no part of this survey.", some_names(foreign), self.path
            )

    def delete_others(self, current: Collection[Path]) -> None:
        """Delete the other results, in a folder of working copies."""
        for result in {*self.results()} - {*current}:
            with suppress(OSError):
                result.unlink()

    def supersede(self, current: Collection[Path], done: set[Path], cut: str | None) -> None:
        """Move aside what the inputs that are `done` gave when they were cut in another way.

        `cut` stands for the area and the grid of the `current` results. The same cut in another
        format stays.
        """
        kinds, stale, mixed = set(map(_kind, current)), list[Path](), list[Path]()
        for path in sorted({*self.path.glob("*")} - {*current}):
            saved = (receipt := Receipt(path, self.home)).saved()
            if saved.get("cut") != cut or (cut and _kind(path) in kinds):
                inputs = {*receipt.inputs(done)} or done & {*receipt.origin()[0]}
                if inputs & done:
                    (stale if inputs <= done else mixed).append(path)
        self.move_aside(stale, "They are of the same files, with other settings.")
        if mixed := [path for path in mixed if Receipt(path, self.home).saved().get("cut") != cut]:
            log.warning(
                "Left %s in %s, which have points of other files too. They overlap the new "
                "results.",
                some_names(mixed),
                self.path,
            )

    def move_aside(self, results: Iterable[Path], why: str) -> None:
        """Move those of these that are untouched results."""
        aside, moved = (self.delivery or self.home) / RECORDS / "removed" / self.path.name, []
        for result in results:
            with suppress(OSError):
                if self.is_ours(result):
                    aside.mkdir(parents=True, exist_ok=True)
                    moved.append(result.replace(aside / result.name))
        if moved:
            notice("Moved %s to %s. %s", some_names(moved), aside, why)


def add_earlier_inputs(
    catalog: Catalog, frame: Frame | None, folders: Iterable[TileFolder], overwrite: bool
) -> None:
    """Add the files that the folders have results of, so that a rerun on a few keeps the survey.

    Raise for a result whose file can neither be added nor be seen to be gone. With no `frame`,
    none can be added.
    """
    names, doubtful = set(map(_name, catalog.inputs)), []
    given = set(map(full_path, catalog.inputs))
    for folder, result in ((own, path) for own in folders for path in own.results()):
        if inputs := Receipt(result, folder.home).inputs(given):
            doubtful += [result] * (
                not (overwrite or {*inputs} <= given) and folder.is_ours(result)
            )
            continue
        if (name := _name(result)) in names:
            continue
        names.add(name)
        places, units = Receipt(result, folder.home).origin()
        if path := next(filter(Path.exists, places), None):
            with suppress(PointmillError):
                file = open_cloud(path, catalog.hints)
                if frame and str(file.units) == units and Frame.of(file).fits(frame):
                    catalog.add_earlier(file)
                    continue
        is_gone = not path and any(place.parent.exists() for place in places)
        doubtful += [result] if not (is_gone or overwrite) and folder.is_ours(result) else []
    if doubtful:
        raise OverwriteError(
            f"{doubtful[0].parent} has {some_names(doubtful)}, of files that were "
            "not given and cannot be added. Give all the files of the survey, write elsewhere, or "
            "give --overwrite to move those results aside."
        )
    if catalog.earlier:
        notice(
            "The folder has results of %s more, which stay in the survey: %s. To leave them out, "
            "write to a new folder.",
            counted(len(catalog.earlier), "file"),
            some_names(catalog.earlier),
        )


def _kind(path: Path) -> tuple[str, bool]:
    return path.suffix.lower(), is_copc_name(path)


def _name(path: Path) -> str:
    return converted_name(path, "laz").casefold()
