"""A batch on the threads of this process."""

import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

from pointmill.progress import Meter
from pointmill.segmentation.batch.halos import HaloCache
from pointmill.segmentation.batch.job import FileReport, Job, run_job
from pointmill.segmentation.batch.neighbours import BatchFile
from pointmill.segmentation.classifier import Classifier
from pointmill.threads import interrupting


class _StoppedError(Exception):
    pass


def run_on_threads(
    classifier: Classifier, jobs: list[Job], batch_files: dict[Path, BatchFile], bar: Meter
) -> Generator[FileReport, None, None]:
    """Run the jobs, and yield the report of each as it ends. Closing the generator stops them.

    Two files are open at a time, so that one is read or written while the other's tiles run.
    Both draw on the classifier's one pool of threads.
    """
    classifier.expect(sum(job.input.file.count for job in jobs))
    stop = threading.Event()

    def run(job: Job) -> FileReport:
        counted = []

        def advance(points: float) -> None:
            if stop.is_set():
                raise _StoppedError
            counted.append(points)
            bar.advance(points)

        report = run_job(classifier, job, halo_cache.halos_for(job.input.path, advance), advance)
        bar.skip(job.input.file.count - sum(counted))
        return report

    with closing(
        HaloCache(classifier, batch_files, [job.input.path for job in jobs])
    ) as halo_cache:
        files = ThreadPoolExecutor(min(2, classifier.threads), "pointmill-file")
        try:
            for future in as_completed([files.submit(run, job) for job in jobs]):
                yield future.result()
        except KeyboardInterrupt:
            stop.set()
            with interrupting():
                files.shutdown(cancel_futures=True)
            raise
        finally:
            stop.set()
            files.shutdown(cancel_futures=True)
