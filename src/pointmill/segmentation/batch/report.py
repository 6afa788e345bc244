"""The report of a batch of classified clouds, as text and as JSON."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pointmill.collection.cutting.styles import Style
from pointmill.collection.report import ModelReport
from pointmill.config.classes import (
    IGNORED,
    UNLABELLED_CODES,
    VEGETATION_LAYERS,
    Classes,
    code_name,
)
from pointmill.progress import counted, printable
from pointmill.segmentation.batch.job import FileReport


@dataclass(frozen=True, kw_only=True)
class BatchReport(ModelReport):
    """A report with the points of each file by class, and the codes that were kept or lost."""

    classes: Classes
    style: Style = field(default_factory=Style)  # whose codes are the ones written

    def to_dict(self) -> dict[str, Any]:
        points = sum(file.points for file in self.files)
        more = {"outputs": [*map(str, self.outputs)]} if self.outputs else {}
        files = [*map(self._describe, self.files)]
        return super().to_dict() | more | {"points": points, "files": files}

    def summary(self, out: object = None) -> str:
        given, kept, las = Counter[int](), Counter[int](), self.classes.follows_las
        for file in (file for file in self.files if file.status == "done"):
            kept.update(dict(file.kept))
            for _, code, points in file.changes:
                given[code] += points
        names = dict(zip(self.classes.written.tolist(), self.classes.names, strict=True))
        if las and given.keys() & VEGETATION_LAYERS[:2]:  # it was split by height
            names |= {code: code_name(code) for code in VEGETATION_LAYERS}
        lines, written = [super().summary(out)], self.style.codes or range(256)
        for title, counts, own in (("Classes", given, names), ("Kept as they were", kept, {})):
            parts = [
                f"{counts[c]:,} {own.get(c) or code_name(c, las)} ({written[c]})"
                for c in sorted(counts)
            ]
            lines += [printable(f"{title}: {', '.join(parts)}.")] if parts else []
        corrected = [file for file in self.files if file.status == "done" and file.hits]
        if used := {index for file in corrected for index, _, points in file.hits if points}:
            points = counted(sum(file.corrected for file in corrected), "point")
            lines += [f"Corrected: {points} in {counted(len(used), 'polygon')}."]
        return "\n".join(lines)

    def _done_sentence(self, files: str, out: object) -> str:
        points = sum(file.points for file in self.files if file.status == "done")
        return (
            f"Classified {files} into {out}: {counted(points, 'point')} in {self.seconds:.1f} s, "
            f"{points / self.seconds:,.0f} a second."
        )

    def _describe(self, file: FileReport) -> dict[str, Any]:
        before, after = np.zeros((2, 256), np.int64)
        for old, new, points in file.changes:
            before[old] += points
            after[new] += points
        counts = self.classes.totals(after).tolist()
        before[self.classes.index_of_code != IGNORED] = before[list(UNLABELLED_CODES)] = 0
        return {
            **file.to_dict(),
            "points": file.points,
            "class_counts": dict(zip(self.classes.names, counts, strict=True)),
            "code_counts": _by_code(self.style.mapped(after)),
            "kept": file.points - int(after.sum()),
            "kept_codes": {str(code): points for code, points in file.kept},
            "lost_codes": _by_code(before),
            "corrected": file.corrected,
        }


def _by_code(points: np.ndarray) -> dict[str, int]:
    return {str(code): int(points[code]) for code in np.flatnonzero(points)}
