"""One file of a bag, whole or cut, as topics and undecoded messages. It is never written to."""

import shutil
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rosbags import rosbag1, rosbag2

from pointmill.errors import explaining_os_errors
from pointmill.formats.drives.ros import unindexed
from pointmill.formats.drives.ros.files import kind_of
from pointmill.formats.drives.ros.messages import Message, Topic
from pointmill.formats.drives.ros.unindexed import CutError, zstd
from pointmill.formats.protocol import DamageError, InputFile

FORMATS = {"bag": "ROS 1 bag", "db3": "ROS 2 bag in SQLite", "mcap": "MCAP"}

_MAGIC = {"bag": unindexed.ROS1_MAGIC, "db3": b"SQLite format 3\0", "mcap": unindexed.MCAP_MAGIC}
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # with which no CDR message starts
_BLOCK = 2**20  # bytes
_MORE_ROOM = "Free some space, or set TMPDIR to a folder that has more."


class BagFile:
    """A `.bag`, `.db3` or `.mcap` file. `counts` has the number of messages on each topic."""

    def __init__(self, path: Path) -> None:
        self._file, self.kind = InputFile(path), kind_of(path)
        self.name, self.is_cut = path.name, False
        self.counts = Counter[Topic]()
        self._is_indexed = False
        with self._unpacked() as plain:
            if self.kind != "db3":
                with suppress(Exception), self._reader(plain) as reader:  # else it is read through
                    for connection in reader.connections:
                        self.counts[self._topic(connection)] += connection.msgcount
                    self._is_indexed = self.kind == "bag" or (  # in MCAP, each index is optional
                        self.counts.total() > 0
                        and any(chunk.channel_count for chunk in reader.storage.chunks)
                    )
            if not self._is_indexed:
                self.counts = Counter(message.topic for message in self._unindexed(plain, ()))

    def messages(self, topics: Collection[Topic]) -> Iterator[Message]:
        """The messages on these topics, in the order of recording."""
        if not any(self.counts[topic] for topic in topics):
            return
        with self._unpacked() as plain:
            read = self._indexed if self._is_indexed else self._unindexed
            for message in read(plain, topics):
                if message.topic not in topics:
                    continue
                if message.topic.encoding == "cdr" and message.data[:4] == _ZSTD_MAGIC:
                    with suppress(zstd.ZstdError):  # it then counts as a damaged message
                        message = message._replace(data=zstd.decompress(message.data))
                yield message

    def _reader(self, path: Path) -> Any:
        return rosbag1.Reader(path) if self.kind == "bag" else rosbag2.Reader(path)

    def _topic(self, connection: Any) -> Topic:
        encoding = "ros1" if self.kind == "bag" else connection.ext.serialization_format
        return Topic.of(connection.topic, connection.msgtype, encoding)

    def _indexed(self, path: Path, topics: Collection[Topic]) -> Iterator[Message]:
        try:
            with self._reader(path) as reader:
                wanted = [one for one in reader.connections if self._topic(one) in topics]
                for connection, recorded, data in reader.messages(wanted):
                    yield Message(self._topic(connection), recorded, data)
        except MemoryError:
            raise
        except Exception as error:  # rosbags passes on those of `struct` and each decompressor
            raise DamageError(f"it is damaged ({str(error).rstrip('.')})") from error

    def _unindexed(self, path: Path, topics: Collection[Topic]) -> Iterator[Message]:
        """Every message. Those on other topics may lack their data."""
        try:
            with path.open("rb") as stream:
                magic = _MAGIC[self.kind]
                if (start := stream.read(len(magic))) != magic:
                    if magic.startswith(start):
                        raise CutError
                    raise DamageError(f"it does not start as a .{self.kind} file of ROS does")
                if self.kind == "db3":
                    yield from _sqlite_messages(path, topics, path != self._file.path)
                elif self.kind == "bag":
                    yield from unindexed.ros1_messages(stream)
                else:
                    yield from unindexed.mcap_messages(stream)
        except CutError:
            self.is_cut = True

    @contextmanager
    def _unpacked(self) -> Iterator[Path]:
        """The file itself, or a scratch copy if it is compressed whole or has a write-ahead log.

        The log has the last messages of a recorder that died. To read it, SQLite writes beside it.
        """
        path = self._file.path
        journal = path.with_name(f"{path.name}-wal")
        has_journal = journal.is_file() and journal.stat().st_size > 0
        with self._file.open() as stream, ExitStack() as stack:
            if has_journal or self._file.suffix == ".zstd":
                scratch = Path(stack.enter_context(TemporaryDirectory(prefix="pointmill-")))
                path = scratch / f"copy.{self.kind}"
                with (
                    explaining_os_errors(scratch, "be written", _MORE_ROOM),
                    path.open("wb") as out,
                ):
                    if has_journal:
                        self.is_cut = True
                        shutil.copyfile(journal, f"{path}-wal")
                    source: Any = stream if has_journal else zstd.open(stream)
                    try:
                        # A plain read would lose all that it had gathered on meeting a cut.
                        out.writelines(iter(partial(source.read1, _BLOCK), b""))
                    except (EOFError, zstd.ZstdError):
                        self.is_cut = True
            yield path


def _sqlite_messages(path: Path, wanted: Collection[Topic], is_copy: bool) -> Iterator[Message]:
    """The rows of a database. rosbags would ignore its log, and refuse one that is cut."""
    place = path.as_uri().removeprefix("file://")
    address = f"file://{place if place.startswith('/') else f'//{place}'}"  # SQLite takes no host
    address += "" if is_copy else "?mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
            database.execute("PRAGMA writable_schema = ON")  # accept fewer pages than it claims
            rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
            topics = {number: Topic.of(*map(str, rest)) for number, *rest in rows}
            for recorded, row, number in _listed_rows(database, topics, wanted):
                query = "SELECT data FROM messages WHERE id = ?"
                (data,) = (wanted and database.execute(query, [row]).fetchone()) or (b"",)
                yield Message(topics[number], recorded, data if isinstance(data, bytes) else b"")
    except sqlite3.DatabaseError as error:
        if "no such" in str(error):
            raise DamageError("it is a database, but not that of a ROS 2 bag") from error
        raise CutError from error


def _listed_rows(
    database: sqlite3.Connection, topics: Mapping[int, Topic], wanted: Collection[Topic]
) -> Iterator[tuple[int, int, int]]:
    """The time, row and topic of each wanted message in order of time, or of all in any order.

    SQLite's own index of times is not used, since it may lie beyond a cut.
    """
    rows = database.execute(
        "SELECT timestamp, id, topic_id FROM messages "
        "WHERE typeof(timestamp) = 'integer' ORDER BY id"
    )
    if not wanted:
        yield from (row for row in rows if row[2] in topics)
        return
    found: list[tuple[int, int, int]] = []
    with suppress(sqlite3.DatabaseError):  # it was noted when the messages were counted
        found.extend(row for row in rows if topics.get(row[2]) in wanted)
    yield from sorted(found)
