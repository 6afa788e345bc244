"""The report of a run."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from pointmill.config.experiment import Experiment
from pointmill.outputs import Output
from pointmill.progress import log
from pointmill.training.budget import Progress
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.run_folder import Run
from pointmill.training.trainer import Outcome, Validation
from pointmill.visualization.report import Page


def write_report(
    folder: Path,
    experiment: Experiment,
    outcome: Outcome,
    validation: Validation,
    progress: Progress,
    sources: Sequence[Path],
) -> None:
    step, ending = Checkpoint.load(outcome.checkpoint).step, "Trained for"
    if outcome.interrupted:
        ending = "Stopped early, after"
    training = f"{ending} {outcome.steps:,} steps, in {timedelta(seconds=round(progress.seconds))}."
    subject = (
        f"{training if outcome.steps else 'Calibrated, with no training.'} The model has the "
        f"weights of step {step:,}, and the scores are those of its validation."
    )
    title = f"Run {folder.absolute().name}"
    settings = experiment.model_dump(mode="json")
    output = Output.unrecorded(Run(folder).report, sources)  # it has pictures of them
    Page(output, title, subject, settings, progress.history).write(validation.findings())
    log.info("The report is in %s", output)
