"""A batch on this machine."""

import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

from pointmill.progress import Meter
from pointmill.segmentation.batch.halos import HaloCache, Place
from pointmill.segmentation.batch.job import FileReport, Job, run_job
from pointmill.segmentation.inference import Classifier
from pointmill.threads import interrupting


class _StoppedError(Exception):
    pass


def run_locally(
    classifier: Classifier, jobs: list[Job], places: dict[Path, Place], bar: Meter
) -> Generator[FileReport, None, None]:
    """Two files are open at a time, so that one is read or written while the other's tiles run.

    Both draw on the classifier's one pool of threads. Closing the generator stops them.
    """
    classifier.expect(sum(job.place.file.count for job in jobs))
    stop = threading.Event()

    def run(job: Job) -> FileReport:
        counted = []

        def advance(points: float) -> None:
            if stop.is_set():
                raise _StoppedError
            counted.append(points)
            bar.advance(points)

        report = run_job(classifier, job, lender.loans(job.place.path, advance), advance)
        bar.skip(job.place.file.count - sum(counted))
        return report

    with closing(HaloCache(classifier, places, [job.place.path for job in jobs])) as lender:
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
