"""Replacing a command's own layers in a GeoPackage, and leaving all the rest of it as it is.

GDAL writes into a copy in scratch space. SQLite then puts the copy's pages back in one transaction,
which a kill cannot cut in half, and which programs that have the file open see.

The checksum of each layer that pointmill wrote is kept in `.pointmill/`, as that of a file is.
"""

import hashlib
import marshal
import os
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pointmill.errors import OverwriteError, PointmillError
from pointmill.formats.layers.database import connect, is_database, quoted, remove_journals
from pointmill.formats.layers.drafts import in_scratch, write_draft
from pointmill.formats.layers.features import Adding, Features, LayerWriter
from pointmill.formats.projection import as_registered
from pointmill.outputs import RECORDS, Output, untouched_checksum
from pointmill.storage import atomic_file, restrict_mode


class GeoPackageWriter(LayerWriter):
    """The claim on some layers of a GeoPackage."""

    def __init__(
        self, path: Path, layers: Sequence[str], overwrite: bool, sources: Sequence[Path]
    ) -> None:
        self.path, self._layers, self._overwrite, self._sources = path, layers, overwrite, sources
        self._records = path.parent / RECORDS / f"{path.name}.layers"
        if is_database(path):
            is_ours = self._is_untouched()
            with connect(path) as database:
                self._require_replaceable(database, is_ours)
        else:
            self._claim_whole()

    @contextmanager
    def open(self, crs: str | None) -> Iterator[Adding]:
        """Yield a function that adds features. The layers change when the block ends well."""
        counts, titles = Counter[str](), dict[str, str]()

        def add(features: Features) -> None:
            title = titles.get(features.layer, features.layer)
            with in_scratch(self.path):
                write_draft(
                    draft,
                    features,
                    crs and as_registered(crs),
                    append=features.layer in counts,
                    # It overwrites, since a name may differ in letter case.
                    layer_options={"OVERWRITE": "YES", "IDENTIFIER": title},
                    dataset_options={"VERSION": "1.2"},  # for older readers
                )
            counts[features.layer] += len(features.shapes)

        with tempfile.TemporaryDirectory(prefix="pointmill-") as folder:
            draft = Path(folder, "draft.gpkg")
            if not is_database(self.path):
                yield add
                self._create(draft, self._verified(draft, counts, []))
                return
            is_ours = self._is_untouched()
            with connect(self.path, "changed") as database:
                others, state = _contents(database), self._watch(database)
                before = state()
                titles |= {name: _free_title(database, name) for name in self._layers}
                earlier = self._require_replaceable(database, is_ours)
                with in_scratch(self.path), closing(sqlite3.connect(draft)) as copy:
                    database.backup(copy)
                yield add
                self._record(self._verified(draft, counts, others), earlier)
                restrict_mode(self.path, self._sources)
                self._put_back(draft, lambda: state() == before)

    def _claim_whole(self) -> Output:
        return Output.claim(self.path, overwrite=self._overwrite, source=self._sources)

    def _is_untouched(self) -> bool:
        """Ask before connecting, since closing a file drops this process's locks on it."""
        return not self._records.is_dir() and untouched_checksum(self.path) is not None

    def _require_replaceable(
        self, database: sqlite3.Connection, is_ours: bool
    ) -> Mapping[str, str]:
        """Raise if one of the layers is there and is the user's work. Return their checksums."""
        if not database.execute("SELECT * FROM pragma_table_info('gpkg_contents')").fetchall():
            raise OverwriteError(f"{self.path}: this database is no GeoPackage. Write elsewhere.")
        if not os.access(self.path, os.W_OK):
            raise PointmillError(f"{self.path}: it is read-only. Write elsewhere.")
        kinds = {name: kind for name in self._layers if (kind := _kind_of(database, name))}
        for name, kind in kinds.items():
            if kind not in ("layer", "table"):
                raise OverwriteError(
                    f"{self.path}: its {kind} {name} has the name of a layer to write. Rename it, "
                    "or write elsewhere."
                )
        if self._overwrite:
            return {}
        found = {name: _checksum(database, name) for name in kinds if kinds[name] == "layer"}
        cause = "pointmill has no record of writing it"
        if theirs := [name for name in kinds if name not in found]:
            cause = f"pointmill did not write its table {theirs[0]}"
        elif self._records.is_dir():
            changed = [name for name, own in found.items() if own not in self._recorded(name)]
            if not changed:
                return found
            cause = f"its layer {changed[0]} is not as pointmill wrote it"
        elif is_ours:
            return found
        raise OverwriteError(
            f"{self.path} is left as it is, since {cause}. Write elsewhere, or give --overwrite to "
            f"write {' and '.join(self._layers)} into it. Its other layers stay."
        )

    def _recorded(self, layer: str) -> list[str]:
        with suppress(OSError), (self._records / layer).open(encoding="latin-1") as record:
            return record.read(200).split()
        return []

    def _record(self, checksums: Mapping[str, str], earlier: Mapping[str, str]) -> None:
        """Record the new layers beside the old, so that either is known after a kill."""
        for layer, checksum in checksums.items():
            # Without a record, a rerun only asks for --overwrite.
            with suppress(PointmillError), atomic_file(self._records / layer, sync=False) as record:
                record.write(f"{checksum} {earlier.get(layer, '')}".encode())

    def _verified(
        self, draft: Path, counts: Mapping[str, int], others: Sequence[str]
    ) -> Mapping[str, str]:
        """The checksums of the draft's layers, if it is whole. GDAL may overlook a full disk."""
        with in_scratch(self.path), closing(sqlite3.connect(draft)) as database:
            if lost := {*map(str.casefold, others)} - {*map(str.casefold, _contents(database))}:
                raise PointmillError(
                    f"{self.path}: GDAL cannot open it to keep {', '.join(sorted(lost))}. "
                    "Write elsewhere."
                )
            for layer, count in counts.items():
                for table in (layer, f"rtree_{layer}_geom_rowid"):
                    if database.execute(f"SELECT count(*) FROM {quoted(table)}").fetchone() != (
                        count,
                    ):
                        raise sqlite3.DatabaseError(f"the layer {layer} is cut short")
            return {layer: _checksum(database, layer) for layer in counts}

    def _create(self, draft: Path, checksums: Mapping[str, str]) -> None:
        with self._claim_whole().open() as stream, draft.open("rb") as content:
            shutil.copyfileobj(content, stream)
            remove_journals(self.path)
            self._record(checksums, {})

    def _watch(self, database: sqlite3.Connection) -> Callable[[], object]:
        """A function whose value changes with each commit, and that works while a writer locks."""
        if database.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            return lambda: database.execute("PRAGMA data_version").fetchone()[0]
        return lambda: ((status := self.path.stat()).st_mtime_ns, status.st_size)

    def _put_back(self, draft: Path, is_unchanged: Callable[[], bool]) -> None:
        """Copy the draft over the file, unless another program has changed that meanwhile."""

        def check(status: int, left: int, pages: int) -> None:
            if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                cause = "another program has locked it. Close it there, and run again"
            elif left == pages - 1 and not is_unchanged():  # the first page has taken the lock
                cause = "another program changed it meanwhile. Run again"
            else:
                return
            raise PointmillError(f"{self.path} is left as it is, since {cause}.")

        with connect(self.path, "changed") as database, closing(sqlite3.connect(draft)) as source:
            source.backup(database, pages=1, progress=check)
            with suppress(sqlite3.Error):  # so that a copy of the file alone has the new rows too
                database.execute("PRAGMA wal_checkpoint(FULL)")


def _kind_of(database: sqlite3.Connection, name: str) -> str | None:
    """What has this name, if anything: a layer, a raster, or a plain table, view or index."""
    where = "WHERE name = ? COLLATE NOCASE AND type != 'trigger'"
    if not (own := database.execute(f"SELECT type FROM sqlite_master {where}", [name]).fetchone()):
        return None
    query = "SELECT data_type FROM gpkg_contents WHERE table_name = ? COLLATE NOCASE"
    content = database.execute(query, [name]).fetchone()
    if content and content[0] not in ("features", "attributes", "aspatial"):
        return "raster"
    return "layer" if content and content[0] == "features" and own[0] == "table" else str(own[0])


def _free_title(database: sqlite3.Connection, layer: str) -> str:
    """An identifier for a layer. No two may share one, and a renamed layer can keep its own."""
    query = "SELECT identifier FROM gpkg_contents WHERE table_name != ? COLLATE NOCASE"
    taken = {title for (title,) in database.execute(query, [layer])}
    titles = [layer, *(f"{layer} {number + 2}" for number in range(len(taken)))]
    return next(title for title in titles if title not in taken)


def _contents(database: sqlite3.Connection) -> list[str]:
    return [name for (name,) in database.execute("SELECT table_name FROM gpkg_contents")]


def _checksum(database: sqlite3.Connection, layer: str) -> str:
    """The SHA-256 of a layer's fields and rows."""
    rows = database.cursor()
    rows.row_factory = None
    rows.execute(f"SELECT * FROM {quoted(layer)} ORDER BY _rowid_")
    digest = hashlib.sha256(repr(rows.description).encode())
    while batch := rows.fetchmany(10_000):
        digest.update(marshal.dumps(batch, 2))  # later versions depend on which objects are shared
    return digest.hexdigest()
