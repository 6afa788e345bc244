"""A detector on the scans of ROS bags."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointmill.boxes import Boxes
from pointmill.collection.report import ModelReport, Outcome
from pointmill.collection.targets import OutputGuard, PathLike, names_folder
from pointmill.errors import PointmillError
from pointmill.formats.drives.scan import Drive, TimedScan
from pointmill.formats.drives.tracks import KITTI, WRITERS
from pointmill.formats.source import ReadOptions
from pointmill.predict.bags import BagInputs, BagJob, save_bags, scan_origin
from pointmill.predict.samples import SamplePredictor, SampleResult
from pointmill.predict.saving import InputOrigin
from pointmill.progress import meter

if TYPE_CHECKING:
    from pointmill.formats.drives.ros.recording import BagDrive


_WRITERS = {suffix: writer for suffix, writer in WRITERS.items() if suffix != KITTI}


class DrivePredictor(SamplePredictor):
    """A predictor of boxes that takes bags beside files of single scans."""

    _hints: ReadOptions
    _topic: str | None

    def along(
        self, drive: Drive, score_threshold: float | None = None
    ) -> Iterator[tuple[TimedScan, Boxes]]:
        raise NotImplementedError

    def _result_of(self, origin: InputOrigin, scan: TimedScan, boxes: Boxes) -> SampleResult:
        raise NotImplementedError

    def predict_files(
        self,
        inputs: Any,
        out: PathLike,
        *,
        scheduler: str | None = None,
        suffix: str | None = None,
        overwrite: bool = False,
        topic: str | None = None,
    ) -> ModelReport:
        """Save each file's result in `out`, going on past bad files.

        `suffix` chooses the form of the results in a folder. `topic` is that of a bag's points.
        """
        self._require_open()
        of_others = partial(
            super().predict_files, out=out, scheduler=scheduler, suffix=suffix, overwrite=overwrite
        )
        return save_bags(
            BagInputs(inputs, self._hints, topic or self._topic),
            out,
            overwrite,
            list(_WRITERS),
            of_others,
            partial(self._save_bag, suffix=f".{(suffix or 'jsonl').lstrip('.').lower()}"),
            partial(ModelReport.of, self.model),
            {"scheduler": scheduler},
        )

    def _with_bags(
        self,
        inputs: Any,
        topic: str | None,
        least: float | None,
        of_others: Callable[[Any], Iterator[Any]],
    ) -> Iterator[Any]:
        """A result for each scan of each bag, in its place among those of the other inputs."""
        of_bag = partial(self._bag_results, least=least, claims=OutputGuard(()))
        return BagInputs(inputs, self._hints, topic or self._topic).results(of_others, of_bag)

    def _bag_results(
        self, drive: "BagDrive", least: float | None, claims: OutputGuard
    ) -> Iterator[SampleResult]:
        for scan, boxes in self.along(drive, least):
            yield self._result_of(scan_origin(drive, scan, claims), scan, boxes)

    def _save_bag(self, job: BagJob, suffix: str) -> Outcome:
        drive, out = job.drive, Path(job.out)
        suffix = suffix if names_folder(job.out) else out.suffix.lower()
        if suffix not in (forms := dict.fromkeys([*_WRITERS, *self.RESULT.FORMS])):
            names = ", ".join(form[1:] for form in forms)
            raise PointmillError(f"{drive.path}: for a bag, give --suffix one of {names}.")
        with meter("Predicting", drive.count or 0, "scans") as bar:
            if suffix in _WRITERS:
                with _WRITERS[suffix](output := job.output(suffix)) as write:
                    for scan, boxes in self.along(drive):
                        write(scan, boxes)
                        bar.advance(1)
                return Outcome(drive.path, output.path, "done")
            results = self._bag_results(drive, None, OutputGuard(()))
            for output, result in zip(job.scan_outputs(suffix), results, strict=True):
                result.save(output.path, overwrite=job.overwrite)
                bar.advance(1)
        return Outcome(drive.path, out, "done")
