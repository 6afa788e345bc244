"""What runs on a worker, be it a local process or one of a Dask cluster, and what it is sent.

Workers read and write the files themselves. Of the points, only the halos pass from one to another.
A task may be run again after a death, since outputs are renamed into place.
"""

import pickle
import threading
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from pointmill import __version__
from pointmill.errors import PointmillError, explaining_os_errors
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import BUILT_IN
from pointmill.segmentation.batch.halos import read_halos
from pointmill.segmentation.batch.job import FileReport, Job, run_job
from pointmill.segmentation.batch.neighbours import BatchFile
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.inference import Options
from pointmill.segmentation.tiling import Halo
from pointmill.spill import SCRATCH_REMEDY

_SHARED = "Workers need this release of pointmill, and the model and files at the same paths."

_loading = threading.Lock()

Finished = Generator[tuple[Job, FileReport], None, None]


@dataclass(frozen=True)
class ClassifierRecipe:
    """What a worker needs to make the client's classifier, and to check that it has."""

    model: Path
    options: Options
    digest: str
    version: str

    @classmethod
    def of(cls, classifier: Classifier, threads: int) -> "ClassifierRecipe":
        """Describe a classifier, naming its engine so that all workers give the same labels."""
        home = classifier.model.artifact.home
        model = Path(home.name) if home.parent == BUILT_IN else home.absolute()
        options = replace(classifier.options, engine=classifier.model.engine, threads=threads)
        return cls(model, options, classifier.bundle.digest, __version__)


def with_absolute_target(job: Job) -> Job:
    return replace(job, target=job.target and job.target.absolute())


def crash_report(job: Job, remedy: str) -> FileReport:
    """The report of a job that killed every worker that took it."""
    path = job.input.path
    cause = "every worker that took it died, perhaps for want of memory"
    return FileReport.failure(path, f"{path}: {cause}. {remedy}.")


def warn_of_no_halos(path: Path) -> None:
    log.warning(
        "%s: every worker that read it died, so its neighbours go without its points.", path
    )


# The rest runs on the workers.


def halos_task(recipe: ClassifierRecipe, batch_file: BatchFile) -> dict[Path, Halo]:
    return read_halos(_classifier(recipe), batch_file, lambda points: None)


def classify_task(
    recipe: ClassifierRecipe, job: Job, *by_neighbour: dict[Path, Halo]
) -> FileReport:
    halos = [own[job.input.path] for own in by_neighbour if job.input.path in own]
    return run_job(_classifier(recipe), job, halos, lambda points: None)


def halos_to_disk_task(
    recipe: ClassifierRecipe, batch_file: BatchFile, files: dict[Path, Path]
) -> None:
    """Save a file's halos in `files`, which are by recipient and in a private folder.

    Each is whole or absent after a death.
    """
    for recipient, halo in halos_task(recipe, batch_file).items():
        if file := files.get(recipient):
            with explaining_os_errors(file.parent, "hold scratch data", SCRATCH_REMEDY):
                with file.with_suffix(".partial").open("wb") as stream:
                    pickle.dump(halo, stream, pickle.HIGHEST_PROTOCOL)
                file.with_suffix(".partial").replace(file)


def classify_from_disk_task(recipe: ClassifierRecipe, job: Job, files: list[Path]) -> FileReport:
    halos = (pickle.loads(file.read_bytes()) for file in files if file.exists())
    return run_job(_classifier(recipe), job, halos, lambda points: None)


def _classifier(recipe: ClassifierRecipe) -> Classifier:
    with _loading:
        return _load(recipe)


@lru_cache(maxsize=2)
def _load(recipe: ClassifierRecipe) -> Classifier:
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
