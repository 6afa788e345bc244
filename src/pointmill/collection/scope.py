"""The options that say which part of a survey is wanted, on which tiles and in which CRS."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

import numpy as np

from pointmill.addresses import refuse_address
from pointmill.crs import Crs, parse_length
from pointmill.errors import PointmillError
from pointmill.formats.projection import plan_system, require_crs

AreaOption = str | os.PathLike[str] | Sequence[float] | None
GridOption = str | os.PathLike[str] | float | None

MARGIN = 200.0  # metres around an area, within which points are context

_LEAST_TILE, _MOST_TILE = 1.0, 1e6  # metres


@dataclass(frozen=True)
class Scope:
    area: Path | tuple[float, ...] | None = None
    grid: Path | str | None = None  # a tile index, or a length
    to_crs: Crs | None = None

    @classmethod
    def of(cls, area: AreaOption = None, grid: GridOption = None, to_crs: object = None) -> "Scope":
        crs = None if to_crs is None else parse_target(to_crs)
        return cls(parse_area(area), parse_grid(grid), crs)

    def __bool__(self) -> bool:
        return self.cuts or self.to_crs is not None

    @property
    def cuts(self) -> bool:
        return self.area is not None or self.grid is not None

    @property
    def selects(self) -> bool:
        """Whether it may leave points out."""
        return self.area is not None or isinstance(self.grid, Path)

    @property
    def files(self) -> list[Path]:
        return [own for own in (self.area, self.grid) if isinstance(own, Path)]


def parse_area(given: AreaOption) -> Path | tuple[float, ...] | None:
    """A file of polygons, or the four numbers of a box."""
    if given is None:
        return None
    if names_file(given):
        refuse_address(given)
        return Path(given)
    words = re.split(r"[,;\s]+", given.strip("()[] ")) if isinstance(given, str) else given
    try:
        box = np.asarray_chkfinite(np.array(words, float).reshape(2, 2))
    except (TypeError, ValueError):
        box = np.zeros((2, 2))
    if (box[0] >= box[1]).any():
        raise PointmillError(f"The area {given} is no box. Give XMIN,YMIN,XMAX,YMAX, or a file.")
    return tuple(box.ravel().tolist())


def parse_grid(given: GridOption) -> Path | str | None:
    if given is None:
        return None
    size = None if isinstance(given, os.PathLike) else parse_length(given)
    size = None if re.search(r",\d{3}\b", str(given)) else size  # is 1,000 one or a thousand?
    if names_file(given):
        refuse_address(given)
        return Path(given)
    if size is None or not _LEAST_TILE <= size <= _MOST_TILE:
        raise PointmillError(
            f"Cannot cut tiles of {given!r}. Give metres as in 1000, a length such as 2500ft, or "
            "a tile index."
        )
    return str(given)


def parse_target(given: object) -> Crs:
    if not plan_system((crs := require_crs(given)).wkt):
        raise PointmillError(f"Points cannot be put in {crs.name}. Give a projected CRS.")
    return crs


def names_file(given: object) -> TypeGuard[str | os.PathLike[str]]:
    """Whether an area or a grid is a file's name, and not numbers."""
    is_name = isinstance(given, str) and re.search(
        r"\.[a-z]\w+$|[/\\]", given.strip(), re.IGNORECASE
    )
    return bool(is_name) or isinstance(given, os.PathLike)
