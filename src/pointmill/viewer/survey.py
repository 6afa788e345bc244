"""The files that the viewer shows, read into one store with the classes of their references."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pointmill.cloud import PointCloud, class_codes, side_by_side
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import find_clouds
from pointmill.formats.pairing import paired_chunks
from pointmill.formats.source import ReadOptions, Source, log_assumptions
from pointmill.formats.table import converted_name
from pointmill.formats.vertical import systems_agree
from pointmill.progress import counted, meter
from pointmill.segmentation.metrics import count_pairs
from pointmill.threads import allowed_cores
from pointmill.viewer.store import FIELDS, PointStore, Rows


class ViewedFiles:
    """Clouds in one CRS. Positions are local: in metres from the origin of the `store`."""

    def __init__(
        self, paths: Sequence[Path], hints: ReadOptions, reference: Path | None = None
    ) -> None:
        self.files = [open_cloud(path, hints) for path in paths]
        self._references = _references_for(self.files, reference, hints) if reference else []
        _require_one_frame(self.files)
        for file in self.files + self._references if self.files[1:] else ():
            file.to_metres = self.files[0].to_metres  # degrees may each choose another meridian
        log_assumptions(item for file in self.files for item in file.assumptions())

        self.has_reference = bool(reference)
        self.has_las_codes = all(own.has_las_codes for own in self.files + self._references)
        present = {"classification"}.union(*(file.fields for file in self.files))
        fields = [name for name in FIELDS if name in present] + ["reference"] * self.has_reference
        self.store = PointStore(fields, sum(file.count for file in self.files))
        self.pairs = np.zeros((256, 256), np.int64)  # points, by reference code and then own code
        self.spans: list[range] = []  # the part of the store that each file fills

    @property
    def name(self) -> str:
        first, others = self.files[0].path.name, len(self.files) - 1
        return f"{first} and {counted(others, 'other file')}" if others else first

    def read(self) -> None:
        with meter("Reading", sum(file.count for file in self.files), "points") as bar:
            for number in range(len(self.files)):
                start = len(self.store)
                for chunk in self._chunks(number):
                    self.pairs += pairs_in(self.store.add(chunk))
                    bar.advance(len(chunk))
                self.spans.append(range(start, len(self.store)))
        if not len(self.store):
            raise PointmillError(f"{self.name}: there are no points to show. Choose another file.")

    def stored(self, local: np.ndarray) -> np.ndarray:
        """The files' own coordinates of N x 3 local positions, the horizontal ones first."""
        return self.files[0].to_metres.inverse(local + self.store.origin)

    def local_height(self, stored: float) -> float:
        metres = self.files[0].to_metres
        sign = -1 if metres.up.startswith("-") else 1
        return float(sign * stored * metres.units.vertical.metres - self.store.origin[2])

    def local(self, shape: Any) -> Any:
        """A flat shape in the files' own coordinates, or an array of them, as a local one."""

        def convert(plan: np.ndarray) -> np.ndarray:
            xyz = self.files[0].to_metres.from_upright(np.column_stack([plan, 0 * plan[:, 0]]))
            return np.asarray((xyz - self.store.origin)[:, :2])

        return shapely.transform(shape, convert)

    def _chunks(self, number: int) -> Iterator[PointCloud]:
        file = self.files[number]
        chunks = file.chunks([n for n in FIELDS if n in file.fields], allowed_cores())
        if self._references:
            return _with_reference(chunks, file, self._references[number])
        return chunks


def pairs_in(rows: Rows) -> np.ndarray:
    """The 256 x 256 counts by reference code and by own code."""
    return count_pairs(reference_codes(rows), rows["classification"])


def reference_codes(rows: Rows) -> np.ndarray:
    """The points' codes in the reference, which are 0 if there is none."""
    has_reference = "reference" in (rows.dtype.names or ())
    return rows["reference"] if has_reference else np.zeros(len(rows), np.uint8)


def _require_one_frame(files: Sequence[Source]) -> None:
    kinds = {(file.units, file.up, file.georeference.wkt): file for file in reversed(files)}
    for other, first in combinations(kinds.values(), 2):
        alike = (first.units, first.up) == (other.units, other.up)
        if not (alike and systems_agree(first.georeference.wkt, other.georeference.wkt)):
            raise PointmillError(
                f"{other.name} has another CRS, height datum or unit than {first.name}. "
                "View them apart."
            )


def _references_for(files: Sequence[Source], reference: Path, hints: ReadOptions) -> list[Source]:
    """Each file's reference: the one that is given, or its namesake in a folder."""
    paths = [reference]
    if reference.is_dir() or files[1:]:
        named = {converted_name(path, "las"): path for path in find_clouds([reference])}
        names = [converted_name(file.path, "las") for file in files]
        if lacking := [f.name for f, name in zip(files, names, strict=True) if name not in named]:
            raise PointmillError(
                f"{reference} has no reference for {lacking[0]}. Give a folder with a file of "
                "each name."
            )
        paths = [named[name] for name in names]
    references = [open_cloud(path, hints) for path in paths]
    for file, own in zip(files, references, strict=True):
        if bare := next((source for source in (file, own) if not source.label_field), None):
            raise PointmillError(
                f"{bare.name}: it has no classes to compare. Name their field with --label-field."
            )
    return references


def _with_reference(
    chunks: Iterator[PointCloud], file: Source, reference: Source
) -> Iterator[PointCloud]:
    """Add the field `reference`. The reference may have the points in another order."""
    pairs = paired_chunks(file, [], reference, ["classification"], allowed_cores())
    for chunk, true in side_by_side(chunks, (theirs for _, theirs in pairs)):
        yield PointCloud(chunk.xyz, {**chunk.fields, "reference": class_codes(true)})
