"""SemanticKITTI's layout: `sequences/08/velodyne/000000.bin`, with a `.label` for each scan."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

LABEL = np.dtype("<u4")  # the class in the low half, and the instance in the high one
LABEL_SUFFIX = ".label"

_FIRST_MOVING = 252
_STILL = [10, 31, 30, 32, 16, 13, 18, 20]  # the code that each moving thing has when it stands


def sequences_in(root: Path) -> dict[int, Path]:
    """The folder of each sequence, by its number."""
    for folder in (root / "dataset/sequences", root / "sequences", root):
        sequences = [scans.parent for scans in sorted(folder.glob("[0-9][0-9]/velodyne"))]
        if sequences:
            return {int(sequence.name): sequence for sequence in sequences}
    return {}


def scans_of(sequence: Path) -> list[Path]:
    return sorted(sequence.glob("velodyne/[!.]*.bin"))


def sequence_of(scan: Path) -> Path | None:
    folder = scan.absolute().parent
    in_layout = folder.name == "velodyne" and folder.parent.name.isdecimal()
    return folder.parent if in_layout and scan.suffix.lower() == ".bin" else None


def labels_of(scan: Path) -> Path | None:
    sequence = sequence_of(scan)
    path = sequence and sequence / "labels" / f"{scan.stem}.label"
    return path if path and path.is_file() else None


def submission_name(scan: Path) -> str | None:
    """The path of a scan's result within a submission to the benchmark."""
    sequence = sequence_of(scan)
    return f"sequences/{sequence.name}/predictions/{scan.stem}.label" if sequence else None


def label_results_in(folder: Path) -> dict[tuple[str | None, str], Path]:
    """The `.label` results in a submission or any folder of it, by sequence, if known, and stem."""
    results = {}
    for prefix in (
        "",
        "predictions/",
        "*/predictions/",
        "sequences/*/predictions/",
        "dataset/sequences/*/predictions/",
    ):
        for path in folder.glob(f"{prefix}[!.]*{LABEL_SUFFIX}"):
            sequence = path.absolute().parent.parent.name
            in_layout = path.absolute().parent.name == "predictions" and sequence.isdecimal()
            results[sequence if in_layout else None, path.stem] = path
    return results


def label_result_of(scan: Path, results: Mapping[tuple[str | None, str], Path]) -> Path | None:
    """The scan's entry among the `label_results_in` a folder."""
    sequence = sequence_of(scan)
    in_sequence = results.get((sequence.name if sequence else None, scan.stem))
    return in_sequence or results.get((None, scan.stem)) if scan.suffix.lower() == ".bin" else None


def semantic_codes(labels: np.ndarray) -> np.ndarray:
    """The class codes of raw labels, with moving classes merged into static ones.

    The single-scan task does the same, and the codes then fit a byte.
    """
    table = np.arange(2**16, dtype=np.uint16)
    table[_FIRST_MOVING : _FIRST_MOVING + len(_STILL)] = _STILL
    return table[labels & 0xFFFF]
