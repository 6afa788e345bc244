"""The report of a batch of files, whatever the task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pointmill.progress import counted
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
        }


@dataclass(frozen=True)
class Report:
    """What a batch did: the model and engine that ran, and the outcome of each file."""

    model: Path
    model_hash: str
    engine: str
    device: str
    reason: str  # for that engine
    seconds: float
    files: Sequence[Any]  # an `Outcome` for each, in the order given
    warnings: Sequence[str]  # with notices and assumptions

    @classmethod
    def of(
        cls,
        runner: Runner,
        seconds: float,
        files: Sequence[Outcome],
        warnings: Sequence[str],
        *more: Any,
    ) -> Self:
        artifact, where = runner.artifact, (runner.engine, runner.device, runner.reason)
        return cls(
            artifact.home,
            artifact.digest,
            *where,
            seconds,
            files,
            list(dict.fromkeys(warnings)),
            *more,
        )

    @property
    def failed(self) -> list[Any]:
        return [file for file in self.files if file.status == "failed"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": str(self.model),
            "model_hash": self.model_hash,
            "engine": self.engine,
            "device": self.device,
            "reason": self.reason,
            "seconds": round(self.seconds, 3),
            "warnings": list(self.warnings),
            "files": [file.to_dict() for file in self.files],
        }

    def summary(self, out: object) -> str:
        """The text that the command prints.

        It is empty for one file that failed, whose error says it all.
        """
        statuses = Counter(file.status for file in self.files)
        if len(self.files) == statuses["failed"] == 1:
            return ""
        done, skipped, failed = (
            counted(statuses[s], "file") for s in ("done", "skipped", "failed")
        )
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
