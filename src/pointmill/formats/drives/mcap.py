"""Writing scans and their boxes as an MCAP file of standard ROS 2 messages."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from pointmill.boxes import Boxes
from pointmill.errors import FormatError
from pointmill.extras import require
from pointmill.formats.drives.scan import TimedScan
from pointmill.outputs import Output

_LATEST_TIME = 2**31  # seconds


class McapWriter:
    """Writes scans one at a time. The file appears when the `with` block ends without an error."""

    def __init__(self, output: Output) -> None:
        require("bags", f"Writing {output}")
        self._output, self._session = output, _bag_for(output)
        self._connections: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self._bag = self._session.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._session.__exit__(*error)

    def write(
        self, scan: TimedScan, boxes: Boxes | None = None, colours: np.ndarray | None = None
    ) -> None:
        """Add a scan, with its pose, its boxes and N x 3 uint8 colours for its points.

        Boxes are in the sensor's frame. Their velocities are in the world's axes if the scan has a
        pose and the box has a track, and otherwise in the sensor's.
        """
        from pointmill.formats.drives.ros.messages import SECOND, typestore
        from pointmill.formats.drives.ros.publishing import messages_of

        if not 0 <= scan.time < _LATEST_TIME:
            raise FormatError(
                f"{self._output}: a ROS message cannot hold the time of {scan.name}, "
                f"{scan.time:g} s. Give times in seconds, from 0 upwards."
            )
        stamp, store = round(scan.time * SECOND) if scan.stamp is None else scan.stamp, typestore()
        for topic, message in messages_of(scan, stamp, boxes, colours):
            kind = message.__msgtype__
            if topic not in self._connections:
                self._connections[topic] = self._bag.add_connection(topic, kind, typestore=store)
            self._bag.write(self._connections[topic], stamp, store.serialize_cdr(message, kind))


@contextmanager
def _bag_for(output: Output) -> Iterator[Any]:
    """A bag whose one file becomes the output. rosbags writes only to a folder of its own."""
    from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

    path = output.path
    with (
        output.open() as stream,
        TemporaryDirectory(".partial", f".{path.name}.", path.parent) as draft,
    ):
        bag = Writer(folder := Path(draft, "bag"), version=8, storage_plugin=StoragePlugin.MCAP)
        bag.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
        with bag:
            yield bag
        with (folder / "bag.mcap").open("rb") as written:
            shutil.copyfileobj(written, stream)
