"""Checkpoints: heights surveyed in the field, read from a table as surveyors save it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud, concatenate_clouds
from pointmill.crs import DEGREE, Units
from pointmill.errors import FormatError
from pointmill.formats.protocol import Original
from pointmill.formats.schema import normalise_name
from pointmill.formats.text.file import TextFile
from pointmill.formats.text.layout import NamesError
from pointmill.geometry.rectangles import within
from pointmill.progress import counted, log, notice

_LONGEST = 16 * 2**20  # bytes
_MOST_NOTES = 8  # columns after the height
_NAME_WORDS = "id", "name", "point", "pt", "no", "number", "station", "label", "checkpoint", "index"


@dataclass(frozen=True)
class Checkpoints:
    names: Sequence[str]
    xyz: np.ndarray  # in metres


def read_checkpoints(
    path: Path, columns: Sequence[str] | None, units: Units, boxes: Sequence[np.ndarray]
) -> Checkpoints:
    """Read a table in the survey's CRS, and in its `units` unless the header names others.

    `boxes` are the bounds of the files in metres. They settle whether north or east comes first.
    """
    original = Original(path)
    if original.size > _LONGEST:
        raise original.refusal(f"it is larger than the limit of {_LONGEST // 2**20} MiB.")
    table = _open(original, columns)
    cloud, stated = concatenate_clouds(table.chunks(table.fields, 1)), table.crs()
    plan, height = units.horizontal, units.vertical
    if stated.units and stated.units.horizontal == DEGREE:
        raise original.refusal("it is in degrees. Give the checkpoints in the survey's own CRS.")
    if stated.units and not stated.vertical_is_implied:
        same = abs(stated.units.vertical.metres / height.metres - 1) < 1e-4  # either foot
        height = height if same else stated.units.vertical
    xyz, names = cloud.xyz * [plan.metres, plan.metres, height.metres], _names(cloud)
    if not (whole := np.isfinite(xyz).all(axis=1)).all():
        lacking = [name for name, has in zip(names, whole, strict=True) if not has]
        listed = counted(len(lacking), "checkpoint"), ", ".join(lacking[:5])
        log.warning("%s: leaving out %s with no position or height: %s", path, *listed)
        xyz, names = xyz[whole], [name for name, has in zip(names, whole, strict=True) if has]

    def inside(points: np.ndarray) -> int:
        return int(np.any([within(points, box, 0) for box in boxes], axis=0).sum())

    swapped = xyz[:, [1, 0, 2]]
    if not inside(xyz) and inside(swapped):
        notice(
            "%s: north comes before east, since only then do its points lie in the survey.", path
        )
        xyz = swapped
    elif not inside(xyz):
        raise original.refusal(
            "none of its checkpoints lies in the survey. Check that they are in the same CRS and "
            "units, or name the columns with --checkpoint-columns, as in id,y,x,z."
        )
    elif not (columns or table.has_header) and inside(swapped) > inside(xyz) / 2:
        raise original.refusal(
            "it has no header, and its points fit the survey with east or with north first. Name "
            "the columns with --checkpoint-columns, as in id,y,x,z."
        )
    return Checkpoints(names, xyz)


def _open(original: Original, columns: Sequence[str] | None) -> TextFile:
    """Without names that we know, a row is a point's name, two coordinates, a height and notes."""
    try:
        return TextFile(original, columns)
    except FormatError as error:
        unnamed = isinstance(error.__cause__, NamesError) and not columns
        for notes in range(_MOST_NOTES + 1 if unnamed else 0):
            with suppress(FormatError):
                table = TextFile(original, ["id", "x", "y", "z", *[""] * notes])
                notice("%s: its columns are taken as a name, a position and a height.", table.name)
                return table
        raise FormatError(str(error).replace("--columns", "--checkpoint-columns")) from error


def _names(cloud: PointCloud) -> list[str]:
    """The column that names the points, or else their numbers from 1."""
    named = [f for f in cloud.fields if normalise_name(f).startswith(_NAME_WORDS[:4])]
    named += [f for f in cloud.fields if normalise_name(f).endswith(_NAME_WORDS)]
    named += [f for f, values in cloud.fields.items() if values.dtype.kind == "O"]
    values = cloud.fields[named[0]] if named else np.arange(len(cloud)) + 1
    return [value if isinstance(value, str) else f"{value:.15g}" for value in values.tolist()]
