"""Boxes in the frame of their cloud, as JSON or as a table."""

import csv
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
)

from pointmill.boxes import Box, Boxes
from pointmill.errors import FormatError
from pointmill.formats.boxes.lines import number_of, numbers_in, read_lines, read_text

SUFFIXES = (".json", ".txt", ".csv")
COLUMNS = ("x", "y", "z", "length", "width", "height", "yaw", "class_name", "score")

_SYNONYMS = {
    "x": "cx center_x centre_x",
    "y": "cy center_y centre_y",
    "z": "cz center_z centre_z",
    "length": "l dx",
    "width": "w dy",
    "height": "h dz",
    "yaw": "heading heading_angle",
    "class_name": "class name label category category_name type",
    "score": "confidence",
}
_COLUMN_OF = {word: name for name, words in _SYNONYMS.items() for word in [name, *words.split()]}
_FORM = "Write x y z length width height yaw class on each line"
_USUAL_MOST = 200  # lines; more with only numbers are likelier to be points
_NAME, _MOST_YAW = 7, 4 * math.pi


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    center: Annotated[
        tuple[float, float, float], Field(validation_alias=AliasChoices("center", "centre"))
    ]
    size: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    yaw: Annotated[float, Field(ge=-_MOST_YAW, le=_MOST_YAW)]
    class_name: Annotated[
        str, Field(validation_alias=AliasChoices("class_name", *_SYNONYMS["class_name"].split()))
    ]
    score: float = 1.0


_RECORDS = TypeAdapter(list[_Record])


def read_boxes(path: Path) -> Boxes:
    return Boxes.gather(_from_json(path) if path.suffix.lower() == ".json" else _from_table(path))


def resembles_boxes(path: Path) -> bool:
    """Even if it has a fault that `read_boxes` would name."""
    if path.suffix.lower() == ".json":
        return bool(re.search(r'"(?:boxes|yaw)"\s*:', read_text(path)))
    lines = read_lines(path)
    rows = [_cells(line) for _, line in lines[:5]]
    counts = [sum(not math.isnan(number_of(cell)) for cell in cells) for cells in rows]
    named = any(_NAME <= count < len(cells) for count, cells in zip(counts, rows, strict=True))
    return named or (len(lines) <= _USUAL_MOST and any(count in (7, 8) for count in counts))


def as_records(boxes: Boxes) -> list[dict[str, Any]]:
    rounded = Boxes(boxes.values.round(4), boxes.names, boxes.scores.round(4))
    return [vars(box) | {"center": [*box.center], "size": [*box.size]} for box in rounded]


def as_table(boxes: Boxes) -> list[Sequence[object]]:
    """With its header."""
    rows = [
        [*b["center"], *b["size"], b["yaw"], b["class_name"], b["score"]] for b in as_records(boxes)
    ]
    return [COLUMNS, *rows]


def place_of(name: str, path: Path) -> str:
    """The file, with the first line that has this class."""
    pattern = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)", re.IGNORECASE)
    line = next((number for number, text in read_lines(path) if pattern.search(text)), None)
    return f"{path}, line {line}" if line else str(path)


def _from_json(path: Path) -> list[Box]:
    try:
        tree = json.loads(read_text(path).rstrip() or "[]")
        records = _RECORDS.validate_python(tree.get("boxes") if isinstance(tree, dict) else tree)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = f", box {int(fault['loc'][0]) + 1}" if fault["loc"] else ""
        raise FormatError(
            f"{path}{place}: {' '.join(map(str, fault['loc'][1:2])) or 'boxes'}: {fault['msg']}. "
            "Give a list of boxes, each with center, size, yaw (in radians) and class_name."
        ) from None
    return [Box(**vars(record)) for record in records]


def _from_table(path: Path) -> list[Box]:
    rows = [(number, _cells(line)) for number, line in read_lines(path)]
    headers = [n for n, (_, cells) in enumerate(rows) if {*COLUMNS[:-1]} <= {*_columns(cells)}]
    header = _columns(rows[headers[0]][1]) if headers else None
    boxes = []
    for number, cells in rows[headers[0] + 1 if headers else 0 :]:
        if header and len(cells) == len(header):
            cells = [cells[header.index(name)] for name in COLUMNS if name in header]
        elif header or len(cells) not in (len(COLUMNS) - 1, len(COLUMNS)):
            raise FormatError(
                f"{path}, line {number}: it has {len(cells)} values. {_FORM}, or the columns "
                "that a header with those names lists."
            )
        elif math.isnan(number_of(cells[0])) and not math.isnan(number_of(cells[_NAME])):
            cells.insert(_NAME, cells.pop(0))
        name = cells.pop(_NAME).removeprefix("'")
        x, y, z, length, width, height, yaw, *score = numbers_in(cells, path, number)
        if min(length, width, height) <= 0 or abs(yaw) > _MOST_YAW or not name:
            raise FormatError(
                f"{path}, line {number}: a box needs a size above 0, a yaw in radians and a "
                f"class. {_FORM}."
            )
        boxes.append(Box((x, y, z), (length, width, height), yaw, name, *score))
    return boxes


def _cells(line: str) -> list[str]:
    mark = next((mark for mark in ";\t," if line.count(mark) >= _NAME), " ")
    if mark == "," and len(line.split()) > _NAME and not re.search(r"\D,|,\D", line):
        mark = " "  # the commas are decimal
    text = " ".join(line.split()) if mark == " " else line.rstrip(mark)
    return [
        cell.strip() for cell in next(csv.reader([text], delimiter=mark, skipinitialspace=True))
    ]


def _columns(cells: list[str]) -> list[str]:
    return [_COLUMN_OF.get(re.sub(r"[\s_-]+", "_", cell.casefold()), "") for cell in cells]
