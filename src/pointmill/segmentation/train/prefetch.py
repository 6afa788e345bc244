"""Preparing a dataset's samples: some before training starts, and the rest beside it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pointmill.datasets.samples import Part, as_part
from pointmill.errors import PointmillError
from pointmill.formats.source import Hints
from pointmill.loaders.context import Ranks
from pointmill.loaders.sampling import seeded_order
from pointmill.progress import log, meter
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.train.cache import CachedFile, prepare

_ROUNDS_AHEAD = 3


class _ClosedError(Exception):
    pass


def sample_of(dataset: Any, index: int, hints: Hints) -> Part:
    """A dataset's sample as a `Part`, in whichever form the dataset gives it."""
    return as_part(dataset[index], hints, f"{type(dataset).__name__}[{index}]")


class CachePrefetcher:
    """Prepares a dataset's samples into the cache.

    `ready` grows in a seeded order. Points whose code is in `skip` are left out.
    """

    def __init__(
        self, dataset: Any, hints: Hints, spec: SegmentationSpec, skip: list[int], seed: int
    ) -> None:
        self.ready: list[CachedFile] = []
        self._dataset, self._hints, self._spec, self._skip = dataset, hints, spec, skip
        self._order = seeded_order(dataset, seed)
        self._closed = False
        self._background: threading.Thread | None = None

    def prepare_until(self, enough: Callable[[], bool], ranks: Ranks) -> None:
        """Prepare samples until there are `enough`.

        Processes that share a cache each fill it with their own part of the next rounds.
        """
        size = ranks.local_size
        with ThreadPoolExecutor(ranks.threads) as pool, meter("Preparing", len(self._order)) as bar:
            for position, index in enumerate(self._order):
                if self.ready and enough():
                    return
                if size > 1 and position % size == 0:
                    for ahead in self._order[position + ranks.local_rank :: size][:_ROUNDS_AHEAD]:
                        self._prepare(ahead, pool, ranks.threads, lambda _: bar.advance(0))
                self.ready.append(self._prepare(index, pool, ranks.threads, bar.advance))
                bar.reach(position + 1, "")

    def prepare_rest_in_background(self) -> None:
        if len(self.ready) < len(self._order):
            log.info(
                "Starting with %d of %d training files; the rest join as they are read.",
                len(self.ready),
                len(self._order),
            )
            self._background = threading.Thread(target=self._prepare_rest, daemon=True)
            self._background.start()

    def close(self) -> None:
        self._closed = True
        if self._background:
            self._background.join()
            if len(self.ready) < len(self._order):
                log.info("Training drew on %d of %d files.", len(self.ready), len(self._order))

    def _prepare(
        self, index: int, pool: ThreadPoolExecutor, threads: int, advance: Callable[[float], None]
    ) -> CachedFile:
        part = sample_of(self._dataset, index, self._hints)
        return prepare(part, self._spec, self._skip, pool, threads, advance)

    def _prepare_rest(self) -> None:
        with ThreadPoolExecutor(1) as pool, suppress(_ClosedError):
            for index in self._order[len(self.ready) :]:
                try:
                    self.ready.append(self._prepare(index, pool, 1, self._stop_if_closed))
                except PointmillError as error:
                    log.warning("Training goes on without a file. %s", error)

    def _stop_if_closed(self, fraction: float) -> None:
        if self._closed:
            raise _ClosedError
