"""A batch on a Dask cluster. Of the points, only the loans between files cross the network."""

import logging
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from distributed import Client, Future, KilledWorker, LocalCluster, as_completed

from pointmill import __version__
from pointmill.errors import PointmillError
from pointmill.predict.adjacency import Place, lend
from pointmill.predict.classifier import Classifier, Options
from pointmill.predict.job import FileReport, Job, run_job
from pointmill.progress import Meter, log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import BUILT_IN
from pointmill.runtime.engines.table import AUTO, installed_engines
from pointmill.tasks.segmentation.survey import Loan

_CONNECT_SECONDS = 10
_SHARED = "Workers need this release of pointmill, and the model and files at the same paths."

_loading = threading.Lock()


def run_on_cluster(
    classifier: Classifier, jobs: list[Job], places: dict[Path, Place], bar: Meter, scheduler: str
) -> Generator[FileReport, None, None]:
    """Dask reruns the tasks of a worker that dies, which is safe since outputs are renamed in."""
    workers = min(classifier.threads, len(jobs))
    threads = classifier.threads // workers if scheduler == "local" else classifier.options.threads
    home = classifier.model.artifact.home
    model = Path(home.name) if home.parent == BUILT_IN else home.absolute()
    with _connect(scheduler, workers) as client:
        options = replace(
            classifier.options, engine=_one_engine(classifier, jobs, client), threads=threads or 1
        )
        recipe = (model, options, classifier.bundle.digest, __version__)
        tasks: dict[Future, tuple[Job, list[Future]]] = {}  # Dask frees a loan that none holds
        finished = as_completed(loop=client.loop)

        def submit(job: Job, loans: list[Future]) -> None:
            sent = Job(job.place, job.target and job.target.absolute())
            task = client.submit(_run, recipe, sent, *loans, pure=False)
            tasks[task] = job, loans
            finished.add(task)

        lenders: dict[Path, Future] = {}
        for job in jobs:
            for path in job.place.neighbours.keys() - lenders.keys():
                lenders[path] = client.submit(_lend, recipe, places[path], pure=False)
            submit(job, [lenders[path] for path in job.place.neighbours])
        lenders.clear()

        for task in finished:
            job, loans = tasks.pop(task)
            try:
                report = task.result()
            except KilledWorker as death:
                sound = [loan for loan in loans if loan.key != death.task]
                if len(sound) < len(loans):
                    submit(job, sound)  # it was a neighbour that killed them
                    continue
                cause = "every worker that took it died. Give the workers more memory."
                report = FileReport.failure(job.place.path, f"{job.place.path}: {cause}")
            except CancelledError:
                raise PointmillError(
                    f"{scheduler}: the scheduler went away. Run again to do the other files."
                ) from None
            task.release()
            (bar.advance if report.status == "done" else bar.skip)(job.place.file.count)
            yield replace(report, output=report.output and job.target and job.target.path)


def _one_engine(classifier: Classifier, jobs: list[Job], client: Client) -> str:
    """It is chosen here, among those that every worker has, so that all give the same labels."""
    if classifier.options.engine == AUTO:
        replies = client.run(installed_engines, on_error="return").values()
        theirs = [reply if isinstance(reply, set) else set() for reply in replies]
        classifier.model.keep_to(set.intersection(*theirs or [set()]))
        classifier.expect(sum(job.place.file.count for job in jobs) // max(len(theirs), 1))
    return classifier.model.engine


@contextmanager
def _connect(scheduler: str, workers: int) -> Iterator[Client]:
    if scheduler == "local":
        with (
            LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",  # any other default opens ports to the network
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=None,
                silence_logs=logging.CRITICAL,
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client
        return
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PointmillError(
            f"{scheduler}: no Dask scheduler answers there ({error}). "
            "Give the address that `dask scheduler` prints, or `local`."
        ) from error
    with client:
        if not client.nthreads():
            log.warning("%s has no workers yet; the batch waits for one.", scheduler)
        yield client


Recipe = tuple[Path, Options, str, str]  # with the bundle's digest and pointmill's version


def _lend(recipe: Recipe, place: Place) -> dict[Path, Loan]:
    return lend(_classifier(recipe), place, lambda points: None)


def _run(recipe: Recipe, job: Job, *lent: dict[Path, Loan]) -> FileReport:
    loans = [loans[job.place.path] for loans in lent if job.place.path in loans]
    return run_job(_classifier(recipe), job, loans, lambda points: None)


def _classifier(recipe: Recipe) -> Classifier:
    with _loading:
        return _load(*recipe)


@lru_cache(maxsize=2)
def _load(model: Path, options: Options, digest: str, version: str) -> Classifier:
    if version != __version__:
        raise PointmillError(f"A worker has pointmill {__version__}, not {version}. {_SHARED}")
    try:
        classifier = Classifier(Artifact.open(model), options)
    except PointmillError as error:
        raise PointmillError(
            f"A worker cannot load the model. {_SHARED} It said: {error}"
        ) from None
    if classifier.bundle.digest != digest:
        raise PointmillError(f"{model}: a worker sees another model here. {_SHARED}")
    return classifier
