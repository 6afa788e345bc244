"""A batch on worker processes: this machine's own, or those of a Dask cluster.

Workers read and write the files themselves. Of the points, only the loans between files pass from
one to another. A task may be run again after a death, since outputs are renamed into place.
"""

import pickle
import tempfile
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointmill import __version__, extras
from pointmill.errors import PointmillError, explaining_os_errors
from pointmill.predict.workers import WorkerDiedError, WorkerPool
from pointmill.progress import Meter, log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import BUILT_IN
from pointmill.runtime.engines.table import AUTO, installed_engines
from pointmill.segmentation.batch.halos import Place, read_halos
from pointmill.segmentation.batch.job import FileReport, Job, run_job
from pointmill.segmentation.inference import Classifier, Options
from pointmill.segmentation.tiling import Halo
from pointmill.spill import SCRATCH_REMEDY
from pointmill.storage import remove_drafts

if TYPE_CHECKING:
    import distributed

_CONNECT_SECONDS = 10
_MOST_DEATHS = 2  # of local workers, over one file
_SHARED = "Workers need this release of pointmill, and the model and files at the same paths."

_loading = threading.Lock()

Finished = Generator[tuple[Job, FileReport], None, None]


@dataclass(frozen=True)
class _Recipe:
    """What a worker needs to make the client's classifier, and to check that it has."""

    model: Path
    options: Options
    digest: str
    version: str

    @classmethod
    def of(cls, classifier: Classifier, threads: int) -> "_Recipe":
        """It names the engine, so that all workers give the same labels."""
        home = classifier.model.artifact.home
        model = Path(home.name) if home.parent == BUILT_IN else home.absolute()
        options = replace(classifier.options, engine=classifier.model.engine, threads=threads)
        return cls(model, options, classifier.bundle.digest, __version__)


def run_on_cluster(
    classifier: Classifier, jobs: list[Job], places: dict[Path, Place], bar: Meter, scheduler: str
) -> Generator[FileReport, None, None]:
    """`scheduler` is `local`, or the address of a Dask scheduler."""
    if scheduler == "local":
        finished = _run_on_processes(classifier, jobs, places)
    else:
        finished = _run_on_dask(classifier, jobs, places, scheduler)
    with closing(finished):
        for job, report in finished:
            (bar.advance if report.status == "done" else bar.skip)(job.place.file.count)
            output = job.target.path if report.output and job.target else None  # as it was given
            yield replace(report, output=output)


def _run_on_processes(
    classifier: Classifier, jobs: list[Job], places: dict[Path, Place]
) -> Finished:
    workers = min(classifier.threads, len(jobs))
    classifier.expect(sum(job.place.file.count for job in jobs) // workers)
    recipe = _Recipe.of(classifier, classifier.threads // workers)
    with tempfile.TemporaryDirectory(prefix="pointmill-") as folder:
        try:
            with closing(WorkerPool(workers, Path(folder))) as pool:
                yield from _LocalBatch(recipe, jobs, places, Path(folder)).run(pool)
        finally:
            remove_drafts(*(job.target.path for job in jobs if job.target))


class _LocalBatch:
    """The order of work for a pool. A task is a `Job` to run, or a `Place` that is to lend.

    A job goes ahead of further lending once its neighbours have lent, so few loans wait on disk.
    """

    def __init__(
        self, recipe: _Recipe, jobs: list[Job], places: dict[Path, Place], folder: Path
    ) -> None:
        self._recipe, self._places = recipe, places
        self._unseen = deque(jobs)
        self._ready: deque[Job | Place] = deque()
        self._blocked: dict[Path, list[Job]] = {}  # by lender; empty once that has lent
        self._awaited: Counter[Path] = Counter()  # lenders, by borrower
        self._deaths: Counter[Path] = Counter()
        self._loans: dict[Path, dict[Path, Path]] = defaultdict(dict)  # files, by lender, borrower
        for number, job in enumerate(jobs):
            for side, lender in enumerate(job.place.neighbours):
                self._loans[lender][job.place.path] = folder / f"{number}-{side}.loan"

    def run(self, pool: WorkerPool) -> Finished:
        running: dict[Future[Any], Job | Place] = {}
        while running or self._ready or self._unseen:
            if len(running) == pool.size or not (self._ready or self._unseen):
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                task = running.pop(future)
                try:
                    result = future.result()
                except WorkerDiedError:
                    self._deaths[_path_of(task)] += 1
                    self._ready.appendleft(task)
                else:
                    yield from self._finish(task, result)
            elif not self._ready:
                self._plan(self._unseen.popleft())
            elif self._deaths[_path_of(task := self._ready.popleft())] < _MOST_DEATHS:
                running[self._submit(pool, task)] = task
            elif isinstance(task, Job):
                yield from self._finish(task, _killer(task, "Use fewer --threads"))
            else:
                _warn_of_no_loans(task.path)
                yield from self._finish(task, None)

    def _plan(self, job: Job) -> None:
        for lender in job.place.neighbours:
            if lender not in self._blocked:
                self._ready.append(self._places[lender])
            elif not self._blocked[lender]:
                continue
            self._blocked.setdefault(lender, []).append(job)
            self._awaited[job.place.path] += 1
        if not self._awaited[job.place.path]:
            self._ready.append(job)

    def _submit(self, pool: WorkerPool, task: Job | Place) -> Future[Any]:
        if isinstance(task, Job):
            return pool.submit(_run_from_disk, self._recipe, _absolute(task), self._borrowed(task))
        return pool.submit(_lend_to_disk, self._recipe, task, self._loans[task.path])

    def _finish(self, task: Job | Place, report: Any) -> Finished:
        if isinstance(task, Job):
            for file in self._borrowed(task):
                file.unlink(missing_ok=True)
            yield task, report
            return
        for job in self._blocked[task.path]:
            self._awaited[job.place.path] -= 1
            if not self._awaited[job.place.path]:
                self._ready.append(job)
        self._blocked[task.path].clear()

    def _borrowed(self, job: Job) -> list[Path]:
        return [self._loans[lender][job.place.path] for lender in job.place.neighbours]


def _run_on_dask(
    classifier: Classifier, jobs: list[Job], places: dict[Path, Place], address: str
) -> Finished:
    """Dask blames a death on every task that the worker held, those in its queue included.

    So a job that it gives up on is only a suspect, and is tried alone when the rest are done.
    """
    extras.require("dask", "A batch on a Dask scheduler")
    from distributed import KilledWorker, as_completed

    with _connect(address) as client:
        if classifier.options.engine == AUTO:
            _choose_shared_engine(classifier, jobs, client)
        recipe = _Recipe.of(classifier, classifier.options.threads or 1)

        def submit_lending(path: Path) -> "distributed.Future":
            return client.submit(_lend, recipe, places[path], pure=False)

        def submit(job: Job, loans: Iterable["distributed.Future"]) -> "distributed.Future":
            return client.submit(_run, recipe, _absolute(job), *loans, pure=False)

        killers: set[Path] = set()

        def run_alone(job: Job) -> FileReport:
            loans = []
            for path in [path for path in job.place.neighbours if path not in killers]:
                if isinstance((loan := submit_lending(path)).exception(), KilledWorker):
                    killers.add(path)
                    _warn_of_no_loans(path)
                else:
                    loans.append(loan)
            try:
                return submit(job, loans).result()
            except KilledWorker:
                return _killer(job, "Give the workers more memory")

        neighbours = dict.fromkeys(path for job in jobs for path in job.place.neighbours)
        lenders = {path: submit_lending(path) for path in neighbours}
        tasks = {submit(job, map(lenders.__getitem__, job.place.neighbours)): job for job in jobs}
        lenders.clear()  # Dask frees a loan once its borrowers are done
        suspects = []
        for task in as_completed(tasks, loop=client.loop):
            job = tasks.pop(task)
            try:
                yield job, task.result()
            except KilledWorker:
                suspects.append(job)
            task.release()
        for job in suspects:
            yield job, run_alone(job)


def _choose_shared_engine(
    classifier: Classifier, jobs: list[Job], client: "distributed.Client"
) -> None:
    replies = client.run(installed_engines, on_error="return").values()
    theirs = [reply if isinstance(reply, set) else set() for reply in replies]
    classifier.model.keep_to(set.intersection(*theirs or [set()]))
    classifier.expect(sum(job.place.file.count for job in jobs) // max(len(theirs), 1))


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
        try:
            yield client
        except CancelledError:
            raise PointmillError(
                f"{address}: the scheduler went away. Run again to do the other files."
            ) from None


def _path_of(task: Job | Place) -> Path:
    return task.place.path if isinstance(task, Job) else task.path


def _absolute(job: Job) -> Job:
    return replace(job, target=job.target and job.target.absolute())


def _killer(job: Job, remedy: str) -> FileReport:
    path = job.place.path
    cause = "every worker that took it died, perhaps for want of memory"
    return FileReport.failure(path, f"{path}: {cause}. {remedy}.")


def _warn_of_no_loans(path: Path) -> None:
    log.warning(
        "%s: every worker that read it died, so its neighbours go without its points.", path
    )


# The rest runs on the workers.


def _lend(recipe: _Recipe, place: Place) -> dict[Path, Halo]:
    return read_halos(_classifier(recipe), place, lambda points: None)


def _run(recipe: _Recipe, job: Job, *lent: dict[Path, Halo]) -> FileReport:
    loans = [loans[job.place.path] for loans in lent if job.place.path in loans]
    return run_job(_classifier(recipe), job, loans, lambda points: None)


def _lend_to_disk(recipe: _Recipe, place: Place, files: dict[Path, Path]) -> None:
    """`files` are by borrower, in a private folder. Each is whole or absent after a death."""
    for borrower, loan in _lend(recipe, place).items():
        if file := files.get(borrower):
            with explaining_os_errors(file.parent, "hold scratch data", SCRATCH_REMEDY):
                with file.with_suffix(".partial").open("wb") as stream:
                    pickle.dump(loan, stream, pickle.HIGHEST_PROTOCOL)
                file.with_suffix(".partial").replace(file)


def _run_from_disk(recipe: _Recipe, job: Job, files: list[Path]) -> FileReport:
    loans = (pickle.loads(file.read_bytes()) for file in files if file.exists())
    return run_job(_classifier(recipe), job, loans, lambda points: None)


def _classifier(recipe: _Recipe) -> Classifier:
    with _loading:
        return _load(recipe)


@lru_cache(maxsize=2)
def _load(recipe: _Recipe) -> Classifier:
    if recipe.version != __version__:
        raise PointmillError(
            f"A worker has pointmill {__version__}, not {recipe.version}. {_SHARED}"
        )
    try:
        classifier = Classifier(Artifact.open(recipe.model), recipe.options)
    except PointmillError as error:
        raise PointmillError(
            f"A worker cannot load the model. {_SHARED} It said: {error}"
        ) from None
    if classifier.bundle.digest != recipe.digest:
        raise PointmillError(f"{recipe.model}: a worker sees another model here. {_SHARED}")
    return classifier
