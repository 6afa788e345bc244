"""What the network made of a file, kept so that other corrections or fields need no second run."""

import json
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointmill.collection.cache import read_arrays, write_arrays
from pointmill.errors import PointmillError
from pointmill.segmentation.postprocessing import ChunkPrediction
from pointmill.storage import atomic_file


@dataclass(frozen=True)
class SavedLabels:
    """A file of predictions, chunk by chunk. Its first line has their `cache_key` and warnings."""

    path: Path
    cache_key: str
    source: Path | None  # which it is no more open than

    def warnings(self) -> list[str] | None:
        """Those of the network's run. None if there has been none with this key."""
        with suppress(OSError, ValueError, TypeError), self.path.open("rb") as stream:
            key, *warnings = json.loads(stream.readline(2**16))
            return warnings if key == self.cache_key else None
        return None

    def recording(
        self, predictions: Iterable[ChunkPrediction], warnings: Sequence[str], chunks: int
    ) -> Generator[ChunkPrediction, None, None]:
        """Pass on so many predictions, and save them before the last, where a writer stops."""
        with atomic_file(self.path, no_more_open_than=[self.source], sync=False) as stream:
            stream.write(json.dumps([self.cache_key, *warnings]).encode() + b"\n")
            for number, prediction in enumerate(predictions, 1):
                is_classified = np.zeros(len(prediction.codes), bool)
                is_classified[prediction.classified] = True
                packed = zlib.compress(
                    prediction.codes.tobytes() + np.packbits(is_classified).tobytes(), 1
                )
                write_arrays(stream, {"": np.frombuffer(packed, np.uint8), **prediction.added})
                if number < chunks:
                    yield prediction
        yield prediction

    def replay(
        self, codes: Iterable[np.ndarray], confidence: Sequence[str]
    ) -> Iterator[ChunkPrediction]:
        """The predictions for chunks whose points came with these codes."""
        try:
            with self.path.open("rb") as stream:
                stream.readline()
                for before in codes:
                    added = {name: own.copy() for name, own in read_arrays(stream).items()}
                    both = np.frombuffer(zlib.decompress(added.pop("").data), np.uint8)
                    classified = np.flatnonzero(np.unpackbits(both[len(before) :]))
                    yield ChunkPrediction(
                        before, both[: len(before)].copy(), classified, None, added, confidence
                    )
        except (OSError, ValueError, LookupError, TypeError, zlib.error) as error:
            self.remove()
            raise PointmillError(f"{self.path}: it cannot be read ({error}). Run again.") from None

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()
