"""The file of results that nuScenes' detection benchmark takes. Its boxes are on the map."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.boxes import NO_TRACK, Box, Boxes
from pointmill.errors import FormatError
from pointmill.formats.boxes.nuscenes import CLASSES, benchmark_names, boxes_of, read_json
from pointmill.outputs import Output

_MOST_BOXES = 500  # of a sample


def as_submitted(boxes: Boxes) -> Boxes:
    """The best boxes of the benchmark's classes, under its names."""
    names = np.array(benchmark_names(boxes.names), str)
    boxes = replace(boxes, names=names)[np.isin(names, CLASSES)]
    return boxes[np.sort(np.argsort(-boxes.scores, kind="stable")[:_MOST_BOXES])]


def write_submission(output: Output, samples: Iterable[tuple[str, Boxes]], cameras: bool) -> None:
    """Write each sample's token and boxes as they come. `cameras` says whether any were used."""
    meta = {"use_camera": cameras, "use_lidar": True}
    meta |= dict.fromkeys(("use_radar", "use_map", "use_external"), False)
    with output.open() as stream:
        stream.write(f'{{"meta": {json.dumps(meta)}, "results": {{'.encode())
        for number, (token, boxes) in enumerate(samples):
            records = [_record(token, box) for box in as_submitted(boxes)]
            stream.write(f"{',' * bool(number)}\n{json.dumps({token: records})[1:-1]}".encode())
        stream.write(b"\n}}\n")


def read_submission(path: Path) -> dict[str, Boxes]:
    """The boxes of each sample, by its token."""
    try:
        with np.errstate(all="ignore"):
            samples = {token: _boxes(own) for token, own in read_json(path)["results"].items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(
            f"{path}: it is neither a model nor a submission to nuScenes ({error!r})."
        ) from error
    for token, boxes in samples.items():
        is_finite = np.isfinite(boxes.values).all() and np.isfinite(boxes.scores).all()
        if not (is_finite and (boxes.values[:, 3:6] > 0).all()):
            raise FormatError(f"{path}: sample {token} has a box with no place, size or score.")
        if odd := set(boxes.names.tolist()) - set(CLASSES):
            raise FormatError(f"{path}: unknown class {min(odd)!r}. Use: {', '.join(CLASSES)}.")
        if len(boxes) > _MOST_BOXES:
            raise FormatError(
                f"{path}: sample {token} has {len(boxes):,} boxes, and may have {_MOST_BOXES}."
            )
    return samples


def _boxes(records: list[dict[str, Any]]) -> Boxes:
    names, scores, velocities, attributes = (
        [record[key] for record in records]
        for key in ("detection_name", "detection_score", "velocity", "attribute_name")
    )
    return boxes_of(records, np.eye(4), names, scores, velocities, NO_TRACK, attributes)


def _record(token: str, box: Box) -> dict[str, Any]:
    length, width, height = box.size
    return {
        "sample_token": token,
        "translation": box.center,
        "size": [width, length, height],
        "rotation": [np.cos(box.yaw / 2), 0, 0, np.sin(box.yaw / 2)],
        "velocity": box.velocity or (0, 0),
        "detection_name": box.class_name,
        "detection_score": box.score,
        "attribute_name": box.attribute or "",
    }
