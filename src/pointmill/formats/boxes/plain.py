"""Boxes in the frame of their cloud, as JSON or as a table."""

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
from pointmill.formats.boxes.lines import is_comment, number_of, numbers_in, read_lines, read_text
from pointmill.formats.rows import Dialect, summary_label
from pointmill.progress import counted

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
_NUMBERS = 7  # in a row, before its class
_REQUIRED = COLUMNS[:-1]
_MOST_YAW = 4 * math.pi  # beyond this, it is surely in degrees
_OUR_UNITS = r"\s*[(\[](m|rad|radians)[)\]]"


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
    boxes = _from_json(path) if path.suffix.lower() == ".json" else _from_table(path)
    for name in (box.class_name for box in boxes):
        if "\N{REPLACEMENT CHARACTER}" in name:
            raise FormatError(
                f"{place_of(name, path)}: its class is unreadable. Save the file as UTF-8."
            )
    return Boxes.gather(boxes)


def resembles_boxes(path: Path) -> bool:
    """Even if it has a fault that `read_boxes` would name."""
    if path.suffix.lower() == ".json":
        return bool(re.search(r'"(?:boxes|yaw)"\s*:', read_text(path)))
    lines = read_lines(path)
    rows = [_cells(line) for _, line in lines[:5]]
    counts = [sum(not math.isnan(number_of(cell)) for cell in cells) for cells in rows]
    named = any(_NUMBERS <= count < len(cells) for count, cells in zip(counts, rows, strict=True))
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
    header_line, header = _find_header(path)
    rows = [(number, _cells(line)) for number, line in read_lines(path) if number > header_line]
    boxes = []
    for number, cells in rows:
        place = f"{path}, line {number}"
        if label := summary_label(cells):
            raise FormatError(f"{place}: {label!r} seems to sum up the other rows. Delete it.")
        boxes.append(_box(_in_order(cells, header, place), path, number))
    return boxes


def _find_header(path: Path) -> tuple[int, list[str]]:
    """Its line number and its columns, or 0 and none. NumPy writes a header as a comment."""
    partial = None
    for number, line in read_lines(path, comments=True):
        names = _cells(re.sub(_OUR_UNITS, "", line.casefold()).lstrip("# "))
        columns = [_COLUMN_OF.get(re.sub(r"[\s_-]+", "_", name), "") for name in names]
        missing = [name for name in _REQUIRED if name not in columns]
        if is_comment(line) and (missing or not all(columns)):
            continue
        if not missing:
            return number, columns
        if len(missing) <= len(_REQUIRED) // 2:
            partial = f"line {number}: its header lacks {', '.join(missing)}"
    if partial:
        raise FormatError(
            f"{path}, {partial}. Name the columns {' '.join(_REQUIRED)}, in metres and radians."
        )
    return 0, []


def _in_order(cells: list[str], header: list[str], place: str) -> list[str]:
    """A row's cells in the order of `COLUMNS`. With no header, the class may also come first."""
    if header:
        used = [header.index(name) for name in COLUMNS if name in header]
        if max(used) < len(cells) <= len(header):
            return [cells[index] for index in used]
    elif len(cells) in (len(_REQUIRED), len(COLUMNS)):
        if math.isnan(number_of(cells[0])) and not math.isnan(number_of(cells[_NUMBERS])):
            cells.insert(_NUMBERS, cells.pop(0))
        return cells
    raise FormatError(
        f"{place}: it has {counted(len(cells), 'value')}. {_FORM}, "
        "or the columns that a header with those names lists."
    )


def _box(cells: list[str], path: Path, line: int) -> Box:
    name = cells.pop(_NUMBERS).removeprefix("'")  # the mark that keeps a spreadsheet's cell as text
    x, y, z, length, width, height, yaw, *score = numbers_in(cells, path, line)
    if min(length, width, height) <= 0 or abs(yaw) > _MOST_YAW or not name:
        raise FormatError(
            f"{path}, line {line}: a box needs a size above 0, a yaw in radians and a class. "
            f"{_FORM}."
        )
    return Box((x, y, z), (length, width, height), yaw, name, *score)


def _cells(line: str) -> list[str]:
    """Without empty ones at the end."""
    separator = next((mark for mark in ";\t," if line.count(mark) >= _NUMBERS - 1), None)
    if separator == "," and len(line.split()) >= _NUMBERS and not re.search(r"\D,|,\D", line):
        separator = None  # the commas are decimal
    return Dialect(separator).cells(line.rstrip(separator))
