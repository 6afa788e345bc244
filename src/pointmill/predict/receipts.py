"""Proof that an output is complete and current, so that a rerun can skip it.

A receipt is written after its output, and names that very file. Whatever a kill interrupts, the
worst outcome is that a file is classified again.
"""

import hashlib
import json
from dataclasses import astuple, replace
from pathlib import Path

from pointmill import __version__
from pointmill.errors import PointmillError
from pointmill.metrics.terrain import TerrainError
from pointmill.predict.adjacency import Place
from pointmill.predict.classifier import Classifier
from pointmill.predict.job import FileReport
from pointmill.progress import log
from pointmill.storage import atomic_file, stamp

_FOLDER = ".pointmill"


class Receipt:
    """Make it before the work, so that an input which changes meanwhile does not match."""

    def __init__(self, classifier: Classifier, place: Place, target: Path, folder: Path) -> None:
        self._input, self._target = place.path, target
        self._path = folder / _FOLDER / f"{target.relative_to(folder)}.json"
        causes = [
            __version__,
            classifier.bundle.digest,
            classifier.options.engine,  # `auto` may choose another for the rest of a job
            classifier.model.device,
            repr(replace(classifier.options, engine="", device=None, threads=None)),
            place.file.reader.identity(),
            sorted(map(stamp, place.neighbours)),
        ]
        self._causes = hashlib.sha256(json.dumps(causes).encode()).hexdigest()

    def redeem(self) -> FileReport | None:
        """The report of the earlier run, if its output still stands and would not differ."""
        try:
            saved = json.loads(self._path.read_bytes())
            if saved["causes"] == self._causes and saved["output"] == stamp(self._target):
                terrain = TerrainError(*saved["terrain"]) if saved["terrain"] else None
                return FileReport(
                    self._input, self._target, "skipped", terrain=terrain, **saved["report"]
                )
        except (OSError, ValueError, KeyError, TypeError, PointmillError):
            pass  # a receipt that cannot be read proves nothing
        return None

    def issue(self, report: FileReport) -> None:
        kept = {name: vars(report)[name] for name in ("points", "changes", "filled_fields")}
        saved = {
            "causes": self._causes,
            "output": stamp(self._target),
            "report": kept,
            "terrain": astuple(report.terrain) if report.terrain else (),
        }
        try:
            with atomic_file(self._path) as stream:
                stream.write(json.dumps(saved).encode())
        except PointmillError as error:
            log.warning("A rerun will classify %s again. %s", self._input, error)
