"""Lengths that a user may give with a unit, as in `3ft`."""

from typing import Annotated

from pydantic import Field

from pointmill.crs import parse_length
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
    if _LEAST <= (parse_length(given) or 0) <= _MOST:
        return parse_length(given, metres_per_unit) or 0
    raise PointmillError(
        f"Cannot make {things} {given!r}. Give metres from {_LEAST:g} to {_MOST:g}, or a "
        "length such as 3ft."
    )


Resolution = Annotated[
    float | str,
    checked_by(parse_resolution),
    Field(title="METRES", description="The side of a cell. It may have a unit, as in 3ft."),
]
