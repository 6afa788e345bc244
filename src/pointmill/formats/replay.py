"""Parsing a text file once, and giving later passes over it the numbers from scratch space."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import FormatError, PointmillError
from pointmill.formats.protocol import Reader
from pointmill.spill import Spill

Parse = Callable[[Collection[str]], Iterator[PointCloud]]

# The fields that a later pass is likely to want.
_USUAL = ("intensity", "return_number", "number_of_returns", "classification", "withheld")
_MOST_KEPT = 2  # recordings, as a batch has two files open


class _Recording:
    """The chunks of one pass, without their fields of text."""

    def __init__(self, first: PointCloud, identity: str) -> None:
        numeric = {name: v for name, v in first.fields.items() if v.dtype.kind != "O"}
        fields = [(name, values.dtype, values.shape[1:]) for name, values in numeric.items()]
        self.identity, self.fields, self.is_whole = identity, set(numeric), True
        self._spill = Spill(np.dtype([("xyz", "f8", 3), ("fields", fields)]))
        self._runs: list[tuple[int, int]] = []

    def add(self, cloud: PointCloud) -> None:
        """Keep a chunk, if there is room for it."""
        if self.is_whole:
            self.is_whole, records = False, self._spill.empty(len(cloud))
            records["xyz"] = cloud.xyz
            for name in self.fields:
                records["fields"][name] = cloud.fields[name]
            with suppress(PointmillError):
                self._runs.append((self._spill.append(records), len(records)))
                self.is_whole = True

    def replay(self, fields: Collection[str]) -> Iterator[PointCloud]:
        for run in self._runs:
            records = self._spill.read(*run)
            yield PointCloud(records["xyz"], {n: records["fields"][n].copy() for n in fields})


_recordings: WeakKeyDictionary[Reader, _Recording] = WeakKeyDictionary()
_lock = threading.Lock()


def parsed_once(reader: Reader, parse: Parse, fields: Collection[str]) -> Iterator[PointCloud]:
    """The chunks that `parse(fields)` gives, from the last whole pass if it had those fields."""
    wanted, identity = [name for name in fields if name in reader.fields], reader.identity()
    recording = _recordings.get(reader)
    if recording and recording.identity == identity and recording.fields.issuperset(wanted):
        yield from recording.replay(wanted)
        return
    spare = [name for name in _USUAL if name in reader.fields and name not in wanted]
    recording, given = None, 0
    try:
        for cloud in parse([*wanted, *spare]):
            (recording := recording or _Recording(cloud, identity)).add(cloud)
            yield PointCloud(cloud.xyz, {name: cloud.fields[name] for name in wanted})
            given += 1
    except FormatError:
        if not spare:
            raise
        yield from islice(parse(wanted), given, None)  # the fault may be in a spare field
        return
    if recording and recording.is_whole:
        with _lock:
            _recordings[reader] = recording
            for old in list(_recordings)[:-_MOST_KEPT]:
                del _recordings[old]
