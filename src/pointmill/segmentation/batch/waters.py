"""The water of a batch, found in the model's classes before any point is made water for it.

So a rerun finds what a first run would. Since a lake's level may be set far from a file, each
result carries a mark of the water that it depends on.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointmill.collection.block import grown
from pointmill.collection.cache import Cache, cache_key
from pointmill.collection.executor import Executor
from pointmill.collection.neighbours import BatchFile
from pointmill.collection.summary import Summary
from pointmill.collection.survey import Survey
from pointmill.collection.water.choice import WaterChoice
from pointmill.geometry.tiled_tin import LONGEST_EDGE

if TYPE_CHECKING:
    from pointmill.collection.water.bodies import Water


class Waters:
    """The water of each surface. With `floods`, the points on it are to become water."""

    def __init__(self, choice: WaterChoice, places: Mapping[Path, BatchFile], floods: bool) -> None:
        self._choice, self._places, self.floods = choice, places, floods
        self.keys: dict[Path, str] = {}  # of the summaries of the model's classes, where known
        self.kept: set[str] = set()  # all in the cache that a rerun may use
        self.found: dict[Path, Water] = {}  # by file
        self._bounds: dict[Path, np.ndarray] = {}
        self._afloat: set[Path] = set()

    def find(
        self,
        surface: Sequence[Path],
        cache: Cache,
        read: Callable[[list[Path]], Mapping[Path, Summary]],
        executor: Executor,
    ) -> "Water":
        """The water of some files. `read` summarises them under their `keys`, or new ones."""
        if surface[0] not in self.found:
            known = {
                p: Summary.load(cache, k) for p in surface if (k := self.keys.get(p)) and k in cache
            }
            summaries = known | dict(read([path for path in surface if path not in known]))
            summaries = {path: own for path, own in summaries.items() if own.points}
            survey = Survey(summaries, cache, lambda paths, _: read(paths))
            found = self._choice.find(survey, self._places[surface[0]].file, executor)
            self.found |= dict.fromkeys(surface, found.water)
            self._bounds |= {path: own.bounds for path, own in summaries.items()}
            self.kept |= found.keys | {self.keys[path] for path in surface if path in self.keys}
            if self.floods:
                from pointmill.collection.water.afloat import files_afloat

                afloat, keys = files_afloat(survey, found.water, executor)
                self._afloat, self.kept = self._afloat | afloat, self.kept | keys
        return self.found[surface[0]]

    def afresh(self) -> "Waters":
        """Another finder for the same files, as for their classes before any correction."""
        other = Waters(self._choice, self._places, floods=False)
        other.keys |= self.keys
        return other

    def flooding(self, path: Path) -> "Water | None":
        """The water on which a file has points of other classes, if it is known to have any."""
        return self._near(path, 1) if path in self._afloat else None

    def mark(self, path: Path, has_heights: bool) -> str:
        """A name for the water that a file's result depends on, as far as it is known."""
        causes = self.flooding(path), has_heights and self._near(path, LONGEST_EDGE)
        return cache_key(*(own or None for own in causes)) if any(causes) else ""

    def _near(self, path: Path, reach: float) -> "Water | None":
        is_known = path in self._bounds
        return self.found[path].near(grown(self._bounds[path], reach)) if is_known else None
