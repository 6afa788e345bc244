"""Lengths that a user may give with a unit, as in `3ft`."""

import re
from typing import Annotated

from pydantic import Field

from pointmill.crs import unit_named
from pointmill.errors import PointmillError
from pointmill.products.product import checked_by

_LEAST, _MOST = 0.01, 1000.0  # metres


def parse_resolution(given: str | float, metres_per_unit: float = 1.0) -> float:
    """A cell's side in the files' unit."""
    return _parse(given, metres_per_unit, "cells of")


def parse_interval(given: str | float, metres_per_unit: float = 1.0) -> float:
    """The height between contours in the files' unit."""
    return _parse(given, metres_per_unit, "contours every")


def parse_limit(given: str | float) -> float:
    """A specification's length in metres."""
    return _parse(given, 1.0, "a limit of")


def _parse(given: str | float, metres_per_unit: float, things: str) -> float:
    if match := re.fullmatch(r"\s*(\d+[.,]?\d*|\.\d+)\s*(\D*)", str(given)):
        number, unit = float(match[1].replace(",", ".")), unit_named(match[2] or "m")
        if unit and _LEAST <= number * unit.metres <= _MOST:
            ratio = unit.metres / metres_per_unit
            return number if abs(ratio - 1) < 1e-4 else number * ratio  # either foot is the file's
    raise PointmillError(
        f"Cannot make {things} {given!r}. Give metres from {_LEAST:g} to {_MOST:g}, or a "
        "length such as 3ft."
    )


Resolution = Annotated[
    float | str,
    checked_by(parse_resolution),
    Field(title="METRES", description="The side of a cell. It may have a unit, as in 3ft."),
]
