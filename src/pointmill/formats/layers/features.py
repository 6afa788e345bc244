"""A batch of features to write, and what writes them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Features:
    """Some features of a layer, in the files' units."""

    layer: str
    kind: str  # of geometry, with " Z" after it if that has heights
    shapes: np.ndarray
    fields: Mapping[str, np.ndarray]
    # For a drawing, which has no fields: the height of each flat shape, and the layer of each.
    elevations: np.ndarray | None = None
    drawn_on: np.ndarray | None = None

    def only(self, chosen: np.ndarray) -> "Features":
        more = (own if own is None else own[chosen] for own in (self.elevations, self.drawn_on))
        fields = {name: own[chosen] for name, own in self.fields.items()}
        return Features(self.layer, self.kind, self.shapes[chosen], fields, *more)

    def rows(self) -> Iterator[tuple[object, ...]]:
        """The fields of each feature as Python's values, in which NaN is None."""
        columns = (own.tolist() for own in self.fields.values())
        return zip(*([None if v != v else v for v in own] for own in columns), strict=True)


Adding = Callable[[Features], None]


class LayerWriter(Protocol):
    """The claim on a file of layers, in one format."""

    path: Path

    @property
    def paths(self) -> list[Path]:
        """The file and any that go with it."""
        return [self.path]

    def open(self, crs: str | None) -> AbstractContextManager[Adding]:
        """Yield a function that adds features. The file changes when the block ends well."""
