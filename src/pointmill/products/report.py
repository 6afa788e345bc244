"""The report of a command that made a product, as text and as JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pointmill.predict.batch_report import Outcome
from pointmill.progress import counted


@dataclass(frozen=True)
class ProductReport:
    """What a command made: its files, its figures, and the outcome of each input."""

    outputs: Sequence[Path]
    figures: Mapping[str, Any]
    files: Sequence[Outcome]
    seconds: float
    warnings: Sequence[str]
    sentence: str = field(default="", repr=False)  # about the figures

    @property
    def failed(self) -> list[Outcome]:
        return [file for file in self.files if file.status == "failed"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "outputs": list(map(str, self.outputs)),
            **self.figures,
            "seconds": round(self.seconds, 3),
            "warnings": list(self.warnings),
            "files": [file.to_dict() for file in self.files],
        }

    def summary(self) -> str:
        """The text that the command prints. It is empty if the errors have said it all."""
        if not self.outputs:
            return ""
        statuses = Counter(file.status for file in self.files)
        used = counted(statuses["done"] + statuses["skipped"], "file")
        text = f"Wrote {', '.join(map(str, self.outputs))} from {used} in {self.seconds:.1f} s."
        if statuses["skipped"]:
            text += f" The work on {statuses['skipped']:,} of them was up to date."
        if statuses["failed"]:
            text += f" {counted(statuses['failed'], 'file')} failed."
        return " ".join(filter(None, [text, self.sentence]))
