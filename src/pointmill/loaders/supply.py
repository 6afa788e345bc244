"""Preparing a folder's files: some before training starts, and the rest beside it."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor

from pointmill.datasets.folder import Part
from pointmill.errors import PointmillError
from pointmill.loaders.cache import Prepared, prepare
from pointmill.progress import log
from pointmill.tasks.segmentation.spec import SegmentationSpec


class _ClosedError(Exception):
    pass


class Supply:
    """`ready` grows in the order of `parts`."""

    def __init__(self, parts: list[Part], spec: SegmentationSpec, skip: Collection[int]) -> None:
        self.ready: list[Prepared] = []
        self._parts, self._waiting, self._spec, self._skip = parts, iter(parts), spec, skip
        self._closed = threading.Event()
        self._background = ThreadPoolExecutor(1)
        self._job = self._background.submit(lambda: None)

    def prepare_until(
        self,
        enough: Callable[[list[Prepared]], bool],
        pool: Executor,
        threads: int,
        advance: Callable[[int], None],
    ) -> None:
        while not enough(self.ready) and (part := next(self._waiting, None)):
            self.ready.append(prepare(part, self._spec, self._skip, pool, threads, advance))

    def prepare_rest_in_background(self) -> None:
        if len(self.ready) < len(self._parts):
            log.info(
                "Starting with %d of %d training files; the rest join as they are read.",
                len(self.ready),
                len(self._parts),
            )
            self._job = self._background.submit(self._prepare_rest)

    def close(self) -> None:
        self._closed.set()
        self._background.shutdown()
        self._job.result()

    def _prepare_rest(self) -> None:
        with ThreadPoolExecutor(1) as pool:
            for part in self._waiting:
                try:
                    self.ready.append(prepare(part, self._spec, self._skip, pool, 1, self._check))
                except PointmillError as error:
                    log.warning("Training goes on without a file. %s", error)
                except _ClosedError:
                    log.info("Training drew on %d of %d files.", len(self.ready), len(self._parts))
                    return

    def _check(self, points: int) -> None:
        if self._closed.is_set():
            raise _ClosedError
