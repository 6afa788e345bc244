"""Where tasks run: on threads, on `local` worker processes, or on a Dask cluster."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pointmill import __version__, extras
from pointmill.collection.workers import WorkerDiedError, WorkerPool
from pointmill.errors import PointmillError
from pointmill.formats.protocol import AT_ONCE
from pointmill.progress import Meter, collecting_warnings, log
from pointmill.threads import first_done, interrupting

if TYPE_CHECKING:
    import distributed

T = TypeVar("T")
Advance = Callable[[float], None]  # reports progress, and may raise to stop the work

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Worker:
    """What a task may use. `advance` takes the units of the task's weight."""

    threads: int = 1
    advance: Advance = lambda _: None


@dataclass(frozen=True)
class Task(Generic[T]):
    """A call that can be pickled. It may be run twice, so it renames its files into place."""

    subject: Any  # what it is for, which stays with the caller
    call: Callable[[Worker], T]
    weight: float = 1.0
    fetches: Sequence[Callable[[], object]] = ()  # of its inputs, which may be made ahead of it


class KilledError(PointmillError):
    """A task that killed every worker that took it."""


class _StoppedError(Exception):
    pass


class Executor:
    """Runs tasks. `scheduler` is None for threads of this process, `local`, or a Dask address.

    Tasks in this process call `tick` as they go, which may raise to stop them.
    """

    def __init__(self, scheduler: str | None, threads: int, tick: Advance = lambda _: None) -> None:
        self.scheduler, self.threads, self._tick = scheduler or None, threads, tick
        if self.is_cluster:
            extras.require("dask", "A batch on a scheduler")
        self.meter: Meter | None = None  # for all the tasks
        self._stack = ExitStack()
        self._pool: Any = None
        self._client: distributed.Client | None = None

    @property
    def is_cluster(self) -> bool:
        return self.scheduler not in (None, "local")

    @property
    def client(self) -> "distributed.Client":
        """The connection to the cluster, which is made when it is first needed."""
        self._client = self._client or self._stack.enter_context(_connect(self.scheduler or ""))
        return self._client

    def close(self) -> None:
        self._stack.close()

    def threads_for(self, tasks: int) -> int:
        """The threads that each of so many tasks may use."""
        if self.scheduler == "local":
            return self.threads // min(self.threads, max(tasks, 1))
        return 1 if self.is_cluster else self.threads

    def results(self, tasks: Sequence[Task[T]], share: float = 0) -> Iterator[tuple[Any, T]]:
        """Like `map`, for tasks of one thread each that must all succeed."""
        with closing(self.map(tasks, share, at_once=self.threads)) as finished:
            for subject, result in finished:
                if isinstance(result, PointmillError):
                    raise result
                yield subject, result

    def map(
        self, tasks: Sequence[Task[T]], share: float = 0, at_once: int = 2
    ) -> Generator[tuple[Any, T | PointmillError], None, None]:
        """Yield the subject of each task as it ends, with its result or its error.

        Together they advance the meter by `share`. On threads, `at_once` tasks are under way: two
        suit files, since one is then read or written while the other is worked on. A task whose
        worker dies is tried once more, alone. Closing the generator stops all of them.
        """
        scale, stop = share / (sum(task.weight for task in tasks) or 1), threading.Event()
        if self.meter and not tasks:
            self.meter.skip(share)
        waiting, suspects, running = deque(tasks), deque[Task[T]](), dict[Future[Any], Any]()
        with (
            self._submitter(len(tasks), min(at_once, self.threads), stop) as (submit, slots),
            _fetching_ahead([] if self.scheduler else tasks),
        ):
            while waiting or suspects or running:
                queue, room = (waiting, slots()) if waiting else (suspects, 1)
                while queue and len(running) < room:
                    task, done = queue.popleft(), _Progress(self.meter, scale, stop, self._tick)
                    running[submit(task, done)] = task, done, queue is suspects
                task, done, was_alone = running.pop(future := first_done(running))
                if future.cancelled():
                    raise PointmillError(
                        f"{self.scheduler}: the scheduler went away. Run again to do the rest."
                    )
                if type(future.exception()).__name__ in (WorkerDiedError.__name__, "KilledWorker"):
                    if not was_alone:
                        suspects.append(task)
                        continue
                    result, warnings = self._killed(), []
                else:
                    result, warnings = future.result()
                for warning in warnings:
                    log.warning("%s", warning)
                done(task.weight - done.amount)
                yield task.subject, result

    def _killed(self) -> KilledError:
        remedy = "Give the workers more memory" if self.is_cluster else "Use fewer --threads"
        return KilledError(f"every worker that took it died, perhaps for want of memory. {remedy}.")

    @contextmanager
    def _submitter(
        self, tasks: int, at_once: int, stop: threading.Event
    ) -> Iterator[tuple[Callable[[Task[Any], Advance], Future[Any]], Callable[[], int]]]:
        """Yield a function that starts a task, and one for how many may be under way."""
        if self.scheduler and tasks:
            worker, pool = Worker(self.threads_for(tasks), _ignore), self._remote_pool()
            yield (
                lambda task, _: pool.submit(_run_remotely, task.call, worker, __version__),
                lambda: (
                    (sum(self.client.nthreads().values()) or 1) if self.is_cluster else pool.size
                ),
            )
            return
        threads, is_interrupted = ThreadPoolExecutor(at_once, "pointmill-task"), False
        try:
            yield (
                lambda task, done: threads.submit(_run, task.call, Worker(self.threads, done)),
                lambda: 2 * at_once,
            )
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            stop.set()
            with interrupting() if is_interrupted else nullcontext():
                threads.shutdown(cancel_futures=True)

    def _remote_pool(self) -> Any:
        if self._pool is None and self.is_cluster:
            self._pool = self.client.get_executor(pure=False)
        elif self._pool is None:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="pointmill-"))
            self._pool = self._stack.enter_context(closing(WorkerPool(self.threads, Path(folder))))
        return self._pool


class _Progress:
    """Passes one task's progress on to the meter, and stops the task when asked to."""

    def __init__(
        self, meter: Meter | None, scale: float, stop: threading.Event, tick: Advance
    ) -> None:
        self._meter, self._scale, self._stop, self._tick = meter, scale, stop, tick
        self.amount = 0.0

    def __call__(self, amount: float) -> None:
        if self._stop.is_set():
            raise _StoppedError
        self._tick(0)
        self.amount += amount
        if self._meter and self._scale:
            self._meter.advance(amount * self._scale)


@contextmanager
def _fetching_ahead(tasks: Sequence[Task[Any]]) -> Iterator[None]:
    """Keep the network busy while the cores are. A task meets any failure again, and reports it."""
    pool = ThreadPoolExecutor(AT_ONCE, "pointmill-ahead")
    try:
        for fetch in (own for task in tasks for own in task.fetches):
            pool.submit(fetch)
        yield
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _ignore(amount: float) -> None:
    pass


def _run(call: Callable[[Worker], T], worker: Worker) -> tuple[T | PointmillError, list[str]]:
    try:
        return call(worker), []
    except PointmillError as error:
        return error, []
    except MemoryError:
        return PointmillError("out of memory. Use fewer --threads or a lower --tile-size."), []


def _run_remotely(
    call: Callable[[Worker], T], worker: Worker, version: str
) -> tuple[T | PointmillError, list[str]]:
    if version != __version__:
        return PointmillError(f"A worker has pointmill {__version__}, not {version}."), []
    with collecting_warnings(this_thread_only=True, silent=True) as warnings:
        return _run(call, worker)[0], warnings


@contextmanager
def _connect(address: str) -> Iterator["distributed.Client"]:
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PointmillError(
            f"{address}: no Dask scheduler answers there ({error}). "
            "Give the address that `dask scheduler` prints, or `local`."
        ) from error
    with client:
        if not client.nthreads():
            log.warning("%s has no workers yet; the batch waits for one.", address)
        yield client
