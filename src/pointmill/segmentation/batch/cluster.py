"""A batch on the workers of a Dask cluster."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pointmill import extras
from pointmill.predict.cluster import connect
from pointmill.runtime.engines.table import AUTO, installed_engines
from pointmill.segmentation.batch.job import FileReport, Job
from pointmill.segmentation.batch.neighbours import BatchFile
from pointmill.segmentation.batch.worker import (
    ClassifierRecipe,
    Finished,
    classify_task,
    crash_report,
    halos_task,
    warn_of_no_halos,
    with_absolute_target,
)
from pointmill.segmentation.classifier import Classifier

if TYPE_CHECKING:
    import distributed


def run_on_dask(
    classifier: Classifier, jobs: list[Job], batch_files: dict[Path, BatchFile], address: str
) -> Finished:
    """Run the jobs on the Dask scheduler at `address`, and yield each with its report as it ends.

    Dask blames a death on every task that the worker held, those in its queue included. So a job
    that it gives up on is only a suspect, and is tried alone when the rest are done.
    """
    extras.require("dask", "A batch on a Dask scheduler")
    from distributed import KilledWorker, as_completed

    with connect(address) as client:
        if classifier.options.engine == AUTO:
            _choose_shared_engine(classifier, jobs, client)
        recipe = ClassifierRecipe.of(classifier, classifier.options.threads or 1)

        def submit_halos(path: Path) -> "distributed.Future":
            return client.submit(halos_task, recipe, batch_files[path], pure=False)

        def submit(job: Job, halos: Iterable["distributed.Future"]) -> "distributed.Future":
            return client.submit(
                classify_task, recipe, with_absolute_target(job), *halos, pure=False
            )

        crashing: set[Path] = set()

        def run_alone(job: Job) -> FileReport:
            halos = []
            for path in [path for path in job.input.neighbours if path not in crashing]:
                if isinstance((halo := submit_halos(path)).exception(), KilledWorker):
                    crashing.add(path)
                    warn_of_no_halos(path)
                else:
                    halos.append(halo)
            try:
                return submit(job, halos).result()
            except KilledWorker:
                return crash_report(job, "Give the workers more memory")

        neighbours = dict.fromkeys(path for job in jobs for path in job.input.neighbours)
        halo_tasks = {path: submit_halos(path) for path in neighbours}
        tasks = {
            submit(job, map(halo_tasks.__getitem__, job.input.neighbours)): job for job in jobs
        }
        halo_tasks.clear()  # Dask frees a halo once its recipients are done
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
    classifier.model.restrict_to(set.intersection(*theirs or [set()]))
    classifier.expect([job.input.file for job in jobs], max(len(theirs), 1))
