"""Points as LAS stores them, in N x size bytes: their readers, and changes of their layout."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import laspy
import numpy as np

from pointmill.cloud import HEIGHT, PointCloud
from pointmill.crs import DEGREE
from pointmill.errors import FormatError
from pointmill.formats.las.layout import Layout, codes_of, stored_xyz
from pointmill.formats.las.laz import CLASS_BYTE
from pointmill.formats.protocol import Reader

if TYPE_CHECKING:
    from pointmill.formats.reprojection import Reprojection
    from pointmill.formats.source import Source

Wanted = Callable[[np.ndarray], np.ndarray]  # which of N x 2 x 2 boxes, in stored coordinates

DEGREES_PER_STEP = 0.006  # of the scan angle, in point formats from 6

_SCALE, _DEGREE_SCALE = 0.001, 1e-8  # of reprojected coordinates
_OLD_LIMITS = {"classification": 31, "return_number": 7, "number_of_returns": 7}


class RecordReader(Reader):
    """A reader whose points can be copied whole into a LAS file."""

    count: int
    claimed_bounds: np.ndarray
    is_indexed: bool  # whether it can pass over the points that are not wanted
    has_usual_chunks = False  # whether they are cut and compressed as those of a new file are

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def records(self, threads: int, wanted: Wanted | None = None) -> Iterator[np.ndarray]:
        """Blocks of records, which have at least the points in the boxes that are wanted."""

    def usual_chunks(self, starts: Sequence[int]) -> list[bytes]:
        """The compressed chunks that start at these points. It must have `has_usual_chunks`."""
        raise NotImplementedError

    def fetches_for(self, wanted: Wanted | None) -> Sequence[Callable[[], object]]:
        """Its `fetches`, unless only some nodes are to be read."""
        return () if wanted and self.is_indexed else self.fetches()


def layout_of(
    file: "Source", reprojection: "Reprojection | None" = None, minor: int | None = None
) -> Layout:
    """The layout for a copy of a file's points: in another CRS and version, and stating its CRS."""
    assert isinstance(file.reader, RecordReader)
    old, georeference = file.reader.layout, file.georeference
    layout = old.in_version(minor) if minor else old
    if reprojection:
        bounds, units = reprojection.bounds(file.stored_bounds), reprojection.units
        plan = _DEGREE_SCALE if units.horizontal == DEGREE else _SCALE
        keeps_heights = reprojection.height_factor == 1 and not reprojection.moves_heights
        height = old.scales[2] if keeps_heights else _SCALE
        step = 1.0 if units.horizontal == DEGREE else 1000.0
        x, y, _ = (
            np.rint(np.nan_to_num(bounds, posinf=0, neginf=0).mean(0) / step) * step
        ).tolist()
        offsets = x, y, old.offsets[2] * keeps_heights
        layout = replace(layout, scales=(plan, plan, height), offsets=offsets)
        return layout.holding(bounds).with_crs(reprojection.wkt)
    is_restated = (
        georeference.given or georeference.file or file.units != (file.crs.units or file.units)
    )
    is_changed = (layout.minor, layout.encoding) != (old.minor, old.encoding)
    wkt = georeference.wkt_in(file.units)
    return layout.with_crs(wkt) if wkt and (is_restated or is_changed) else layout


def fingerprints(records: np.ndarray, layout: Layout) -> np.ndarray:
    """A number for each point, from its place, its time, its intensity and its return."""
    words = np.zeros((len(records), 24), np.uint8)
    words[:, :15] = records[:, :15]
    if found := (layout.point_format.dtype().fields or {}).get("gps_time"):
        words[:, 16:] = records[:, found[1] : found[1] + 8]
    marks = np.zeros(len(records), np.uint64)
    for word in words.view(np.uint64).T:
        marks = (marks ^ word) * np.uint64(0x9E3779B97F4A7C15)
        marks = (marks ^ marks >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
        marks ^= marks >> np.uint64(29)
    return marks


def cloud_of(
    records: np.ndarray, point_format: laspy.PointFormat, grid: Any, fields: Collection[str]
) -> PointCloud:
    """The points of some records. `grid` has their `scales` and `offsets`."""
    packed = records.reshape(-1).view(point_format.dtype())
    points = laspy.ScaleAwarePointRecord(packed, point_format, grid.scales, grid.offsets)
    names = {*point_format.dimension_names}
    return PointCloud(xyz_of(records, grid), {f: np.array(points[f]) for f in fields if f in names})


def xyz_of(records: np.ndarray, grid: Any, axes: int = 3) -> np.ndarray:
    xyz, stored = np.empty((len(records), axes)), stored_xyz(records)
    with np.errstate(over="ignore"):
        for axis in range(axes):
            np.add(stored[:, axis] * grid.scales[axis], grid.offsets[axis], out=xyz[:, axis])
    return xyz


def store_xyz(records: np.ndarray, xyz: np.ndarray, layout: Layout) -> None:
    for axis in range(3):
        _store(records, axis, np.rint((xyz[:, axis] - layout.offsets[axis]) / layout.scales[axis]))


def _store(records: np.ndarray, axis: int, stored: np.ndarray) -> None:
    if not (stored.min(initial=0) >= -(2**31) and stored.max(initial=0) < 2**31):
        raise FormatError(
            "it has points that the new file cannot place. Check its CRS and the bounds in its "
            "header."
        )
    stored_xyz(records)[:, axis] = stored


def in_format(records: np.ndarray, old: laspy.PointFormat, new: laspy.PointFormat) -> np.ndarray:
    """The standard fields of records, in another point format."""
    if old.id == new.id:
        return records[:, : old.size]
    given = laspy.PackedPointRecord(records[:, : old.size].copy().view(old.dtype())[:, 0], old)
    for name, most in _OLD_LIMITS.items() if new.id < 6 <= old.id else ():
        if (found := np.max(np.asarray(given[name]), initial=0)) > most:
            raise FormatError(
                f"its {name} reaches {found}, and before LAS 1.4 the limit is {most}. Leave out "
                f"--las-version{', or use --map-codes' * (name == 'classification')}."
            )
    points = laspy.PackedPointRecord.from_point_record(given, new)
    if old.id < 6 <= new.id:
        points["scan_angle"] = np.rint(given["scan_angle_rank"] / DEGREES_PER_STEP)
    elif new.id < 6 <= old.id:
        points["scan_angle_rank"] = np.rint(given["scan_angle"] * DEGREES_PER_STEP).clip(-90, 90)
    return np.asarray(points.array[:, None].view(np.uint8))


@dataclass(frozen=True)
class Recasting:
    """Takes records from one layout to another, in two steps. Both may change them in place."""

    old: Layout
    new: Layout
    reprojection: "Reprojection | None" = None
    codes: bytes | None = None  # the new one for each of the 256

    @property
    def keeps_chunks(self) -> bool:
        """Whether a compressed chunk still holds, once its first point has its new coordinates.

        The others are coded as steps from that one, but for the heights of the older formats.
        """
        old, new = self.old, self.new
        is_alike = (old.format_id, old.places, old.scales) == (
            new.format_id,
            new.places,
            new.scales,
        )
        is_shift = new.has_grid_of(old) and (old.format_id >= 6 or old.offsets[2] == new.offsets[2])
        return is_alike and is_shift and not (self.reprojection or self.codes)

    def place(self, records: np.ndarray) -> np.ndarray:
        """Give the records their new coordinates, and return those in plan."""
        old, new = self.old, self.new
        if self.reprojection:
            store_xyz(records, self.reprojection(xyz_of(records, old)), new)
            if (own := old.places.get(HEIGHT)) and (kind := old.type_of(HEIGHT)).kind == "f":
                heights = records[:, own].view(kind)
                heights *= self.reprojection.height_factor
        elif old.scales == new.scales and new.has_grid_of(old):  # which is quicker
            steps = np.rint(np.subtract(old.offsets, new.offsets) / new.scales).astype(np.int64)
            for axis in np.flatnonzero(steps).tolist():
                _store(records, axis, stored_xyz(records)[:, axis] + steps[axis])
        else:
            store_xyz(records, xyz_of(records, old), new)
        return xyz_of(records, new, 2)

    def fields(self, records: np.ndarray) -> np.ndarray:
        """Placed records, with the new fields and codes."""
        old, new = self.old, self.new
        if self.codes and old.format_id >= 6:  # an older format may hold only the new ones
            self._recode(records, old.format_id)
        if (old.format_id, old.places) != (new.format_id, new.places):
            given, records = records, np.zeros((len(records), new.size), np.uint8)
            standard = in_format(given, old.point_format, new.point_format)
            records[:, : standard.shape[1]], places = standard, dict(old.places)
            if found := (old.point_format.dtype().fields or {}).get("nir"):
                places["nir"] = slice(found[1], found[1] + 2)
            for name in places.keys() & new.places.keys():
                records[:, new.places[name]] = given[:, places[name]]
        if self.codes and old.format_id < 6:
            self._recode(records, new.format_id)
        return records

    def _recode(self, records: np.ndarray, format_id: int) -> None:
        codes = np.frombuffer(self.codes or b"", np.uint8).take(codes_of(records, format_id))
        if format_id >= 6:
            records[:, CLASS_BYTE] = codes
        elif codes.max(initial=0) > 31:
            raise FormatError(
                f"its point format {format_id} holds classes up to 31, and not {codes.max()}. Add "
                "--las-version 1.4."
            )
        else:
            records[:, 15] = records[:, 15] & 0xE0 | codes
