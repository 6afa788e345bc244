"""The report of a batch of files, whatever is made of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pointmill.progress import counted

if TYPE_CHECKING:
    from pointmill.runtime.runner import Runner


@dataclass(frozen=True)
class Outcome:
    """What became of one file of a batch."""

    input: Path
    output: Path | None
    status: Literal["done", "skipped", "failed"]
    seconds: float = 0.0
    error: str | None = field(default=None, kw_only=True)
    warnings: Sequence[str] = field(default=(), kw_only=True)
    scans: int | None = field(default=None, kw_only=True)  # if it is a bag

    @classmethod
    def failure(cls, path: Path, error: object) -> Self:
        message = str(error) if path.name in str(error) else f"{path}: {error}"
        return cls(path, None, "failed", error=message)

    def to_dict(self) -> dict[str, Any]:
        return {
            "input": str(self.input),
            "output": self.output and str(self.output),
            "status": self.status,
            "error": self.error,
            "warnings": list(self.warnings),
            "seconds": round(self.seconds, 3),
            **({} if self.scans is None else {"scans": self.scans}),
        }


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a command did: the outcome of each file, what it made of them all, and its figures."""

    files: Sequence[Any]  # an `Outcome` for each, in the order given
    seconds: float
    warnings: Sequence[str]  # with notices and assumptions
    outputs: Sequence[Path] = ()
    figures: Mapping[str, Any] = field(default_factory=dict)
    sentence: str = field(default="", repr=False)  # about the figures
    is_rejected: bool = False  # whether it has failed the specification that was given

    folder: Path | None = field(default=None, repr=False)  # which stands for all the outputs

    @property
    def failed(self) -> list[Any]:
        return [file for file in self.files if file.status == "failed"]

    def to_dict(self) -> dict[str, Any]:
        return {
            **self._about(),
            "seconds": round(self.seconds, 3),
            "warnings": list(dict.fromkeys(self.warnings)),
            "files": [file.to_dict() for file in self.files],
        }

    def summary(self, out: object = None) -> str:
        """The text that the command prints. It is empty if the errors have said it all."""
        if not self.outputs:
            return ""
        statuses = Counter(file.status for file in self.files)
        used = counted(statuses["done"] + statuses["skipped"], "file")
        written = self.folder or ", ".join(map(str, self.outputs))
        text = f"Wrote {written} from {used} in {self.seconds:.1f} s."
        if statuses["skipped"]:
            text += f" The work on {statuses['skipped']:,} of them was up to date."
        if statuses["failed"]:
            text += f" {counted(statuses['failed'], 'file')} failed."
        return " ".join(filter(None, [text, self.sentence]))

    def _about(self) -> dict[str, Any]:
        return {"outputs": list(map(str, self.outputs)), **self.figures}


@dataclass(frozen=True, kw_only=True)
class ModelReport(Report):
    """The report of a batch that a model ran on, with that model and its engine."""

    model: Path
    model_hash: str
    engine: str
    device: str
    reason: str  # for that engine

    @classmethod
    def of(
        cls,
        runner: "Runner",
        seconds: float,
        files: Sequence[Outcome],
        warnings: Sequence[str],
        **more: Any,
    ) -> Self:
        more |= {name: getattr(runner, name) for name in ("engine", "device", "reason")}
        more |= {"model": runner.artifact.home, "model_hash": runner.artifact.digest}
        return cls(files=files, seconds=seconds, warnings=list(dict.fromkeys(warnings)), **more)

    def _about(self) -> dict[str, Any]:
        return {
            n: str(getattr(self, n)) for n in ("model", "model_hash", "engine", "device", "reason")
        }

    def summary(self, out: object = None) -> str:
        """The text that the command prints.

        It is empty for one file that failed, whose error says it all.
        """
        statuses = Counter(file.status for file in self.files)
        if len(self.files) == statuses["failed"] == 1:
            return ""
        done, skipped, failed = (
            counted(statuses[s], "file") for s in ("done", "skipped", "failed")
        )
        if scans := [file.scans for file in self.files if file.status == "done" and file.scans]:
            bags = f"{counted(sum(scans), 'scan')} of {counted(len(scans), 'bag')}"
            files = statuses["done"] - len(scans)
            done = f"{counted(files, 'file')} and {bags}" if files else bags
        sentences = {
            "done": self._done_sentence(done, out),
            "skipped": f"Skipped {skipped} already up to date in {out}.",
            "failed": f"{failed} failed.",
        }
        text = " ".join(sentence for status, sentence in sentences.items() if statuses[status])
        engine = f"\nEngine: {self.engine} ({self.device}); {self.reason}."
        return text + engine if statuses["done"] else text

    def _done_sentence(self, files: str, out: object) -> str:
        return f"Saved the results for {files} in {out}, in {self.seconds:.1f} s."
