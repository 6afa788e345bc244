"""`Simulated`, `SimulatedRooms` and `Varied`, whose samples are made when they are first read."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from pointmill.cloud import PointCloud, concatenate_clouds, finite_points
from pointmill.config.classes import BUILDING, Classes
from pointmill.config.data import PHASES, SPLITS, listed
from pointmill.config.settings import Settings, Share, validate
from pointmill.crs import Crs, Units
from pointmill.datasets import simulated
from pointmill.datasets.entries import DatasetConfig
from pointmill.datasets.samples import Part
from pointmill.datasets.simulated import hard
from pointmill.datasets.simulated.hard.planting import planted
from pointmill.datasets.simulated.photogrammetry import photogrammetric
from pointmill.datasets.simulated.rooms import simulate_room
from pointmill.datasets.simulated.scanner import Sensor, scan
from pointmill.datasets.simulated.scenes import Style, random_scene
from pointmill.datasets.simulated.strays import with_strays
from pointmill.datasets.simulated.terrain import Landform, Rng, log_uniform
from pointmill.datasets.simulated.transplant import transplant
from pointmill.errors import LabelError, PointmillError
from pointmill.formats.memory import MemoryReader
from pointmill.formats.protocol import Reader
from pointmill.formats.source import ReadOptions, Source
from pointmill.geometry.squares import group_by_square
from pointmill.segmentation.config import SegmentationData
from pointmill.segmentation.datasets.benchmarks import S3DIS
from pointmill.segmentation.datasets.folder import Folder

_FIELDS = ("intensity", "return_number", "number_of_returns", "classification")
_ADDING_LAS = ("strays", "relief", "photogrammetry", "hard")  # the options that add LAS codes
_PULSES, _WIDEST_SCENE = 110_000, 450
_BARE = 0.3  # the share of hard scenes that have nothing but coordinates
_MATCHED_POINTS, _MATCHED_DENSITY = 130_000, (8, 70)  # of simulated photogrammetry

_Style = Literal["mixed", "town", "park", "waterside", "industrial", "plain", "forest", "quarried"]
_Factor = Annotated[float, Field(ge=0.1, le=10)]
_Density = Annotated[float, Field(ge=0.001, le=1000)]


def _known_kinds(turns: tuple[str, ...]) -> tuple[str, ...]:
    if unknown := {kind for turn in turns for kind in turn.split("+")} - {*hard.KINDS}:
        raise ValueError(f"there is no kind {min(unknown)}; use {', '.join(hard.KINDS)}")
    return turns


_Kinds = Annotated[
    tuple[str, ...], BeforeValidator(listed), Field(min_length=1), AfterValidator(_known_kinds)
]


def _turn(kinds: tuple[str, ...] | None, number: int) -> list[str]:
    """The kinds of one sample. An entry may join several with a plus."""
    return kinds[number % len(kinds)].split("+") if kinds else []


class _Simulation(Settings):
    scenes: int = Field(default=50, ge=1, le=100_000)
    density: tuple[_Density, _Density] = (0.15, 30)  # pulses per square metre
    style: _Style = "mixed"
    rugged: bool = False  # in place of the style
    size: float | None = Field(default=None, ge=20, le=1000)  # metres; by default, by the density
    photogrammetry: bool = False
    plan_error: float | None = Field(default=None, gt=0, le=100)  # the most, in metres
    range_noise: float | None = Field(default=None, gt=0, le=100)  # likewise
    bare: bool | None = None  # whether there are only coordinates; by default, in some hard scenes
    strays: Share = 0.004  # the most noise, as a fraction of the points
    hard: _Kinds | None = None  # of which the scenes take turns


class _Variation(Settings):
    files: tuple[str, ...] = ("*",)  # patterns for the names of those to copy
    copies: int = Field(default=1, ge=1, le=10_000)
    density: tuple[PositiveFloat, PositiveFloat] | None = None  # to thin to
    points: int = Field(default=250_000, ge=1000, le=10**7)  # the most that a copy keeps
    relief: float = Field(default=0, ge=0, le=100)  # the steepest usual gradient that is added
    turn: bool = False
    stretch: tuple[_Factor, _Factor] | None = None  # of widths
    photogrammetry: bool = False
    strays: Share = 0.004
    hard: _Kinds | None = None  # of which the copies take turns


class Simulated:
    """Scenes of every style, under every sensor. Validation gets other scenes than training."""

    def __init__(self, cfg: Any, split: str) -> None:
        config = DatasetConfig.of(cfg)
        self._options = validate(_Simulation, config.entry.options)
        self._seed = _seed(split)
        if _follows_las(config) is False:
            raise PointmillError(
                "Simulated scenes have LAS codes, and data.classes has others. Give the dataset "
                "its own `classes`, as in {ground: [2], building: [6]}."
            )

    def __len__(self) -> int:
        return self._options.scenes

    def __getitem__(self, index: int) -> Part:
        recipe = [
            self._options.model_dump(exclude={"scenes"}, exclude_none=True),
            self._seed,
            range(len(self))[index],
        ]
        scene = partial(self._scene, _turn(self._options.hard, index))
        return _generated(f"simulated scene {index}", recipe, scene)

    def _scene(self, kinds: list[str], rng: Rng) -> PointCloud:
        density = log_uniform(*self._options.density, rng)
        name = "rugged" if self._options.rugged else self._options.style
        style = Style.draw(rng) if name == "mixed" else getattr(Style, name)(rng)
        style = replace(style, giants=0) if kinds else style  # which would bury them
        size = self._options.size or min(np.sqrt(_PULSES / density), _WIDEST_SCENE)
        scene = random_scene(size, rng, style, extras=hard.builders(kinds))
        sensor = Sensor.draw(density, rng)
        if style.land.plane:  # down to the exact surfaces of a drawing
            sensor = replace(sensor, range_noise=sensor.range_noise * rng.random(), strip_error=0)
        if most := self._options.plan_error:
            sensor = replace(sensor, plan_error=most * rng.uniform(0.2, 1))
        if most := self._options.range_noise:
            sensor = replace(sensor, range_noise=most * rng.uniform(0.2, 1))
        cloud = scan(scene, density, rng, sensor)
        if self._options.photogrammetry:
            cloud = _matched(cloud, rng)
        cloud = hard.altered(cloud, kinds, rng)
        is_bare = self._options.bare
        if is_bare or (is_bare is None and kinds and rng.random() < _BARE):
            ones = np.ones(len(cloud), np.uint8)
            bare = {"intensity": 0 * ones, "return_number": ones, "number_of_returns": ones}
            cloud = PointCloud(cloud.xyz, {**cloud.fields, **bare})
        return _noisy(cloud, self._options.strays, rng)


class _Rooms(Settings):
    rooms: int = Field(default=24, ge=1, le=100_000)  # a quarter as many validate
    density: float = Field(default=700, ge=1, le=20_000)  # points per square metre of surface


class SimulatedRooms:
    """Furnished rooms with S3DIS's classes. Validation gets other rooms than training."""

    defaults = S3DIS.defaults

    def __init__(self, cfg: Any, split: str) -> None:
        self._options = validate(_Rooms, DatasetConfig.of(cfg).entry.options)
        self._seed = _seed(split)

    def __len__(self) -> int:
        return -(-self._options.rooms // (4 if self._seed else 1))

    def __getitem__(self, index: int) -> PointCloud:
        return simulate_room(
            len(SPLITS) * range(len(self))[index] + self._seed, self._options.density
        )


class Varied:
    """Copies of a folder's files: thinned, moved onto other terrain, or as photogrammetry."""

    def __init__(self, cfg: Any, split: str) -> None:
        config = DatasetConfig.of(cfg)
        self._options = validate(_Variation, config.entry.options)
        plain = replace(config, entry=config.entry.model_copy(update={"options": {}}))
        self._files, patterns = Folder(plain, split), self._options.files
        every = self._files.paths
        self._numbers = [n for n, path in enumerate(every) if any(map(path.match, patterns))]
        self.paths = [every[number] for number in self._numbers]
        if every and not self.paths:
            raise PointmillError(f"{every[0].parent}: no file is named {' or '.join(patterns)}.")
        self._las = _follows_las(config)

    def __len__(self) -> int:
        return len(self.paths) * self._options.copies

    def __getitem__(self, index: int) -> Part:
        number, copy = divmod(range(len(self))[index], self._options.copies)
        part = self._files[self._numbers[number]]
        if (part.start, part.stop) != (0, 1):
            raise PointmillError(
                f"{part.file.path.parent}: Varied needs a train/ and a val/ folder."
            )
        adds_las = any(dict(self._options)[name] for name in _ADDING_LAS)
        if self._las is False and adds_las:
            raise PointmillError(
                f"{part.file.path.parent}: Varied adds noise and terrain by LAS codes, and the "
                "classes have others. Set its options strays and relief to 0, and leave out "
                "photogrammetry and hard."
            )
        if self._las is None and part.file.label_field and not part.file.has_las_codes:
            raise PointmillError(f"{part.file.name}: its codes are its own. Name data.classes.")
        recipe = [
            self._options.model_dump(exclude={"copies", "files", "hard"}),
            part.file.path.name,
            part.file.count,
            copy,
        ]
        recipe += (kinds := _turn(self._options.hard, index))
        identity = part.file.identity() + repr(part.file.hints)
        return _generated(
            f"copy {copy} of {part.file.name}",
            recipe,
            partial(self._vary, part.file, kinds),
            identity,
        )

    def _vary(self, file: Source, kinds: list[str], rng: Rng) -> PointCloud:
        if not (file.label_field and file.count):
            raise LabelError(f"{file.name}: it has no labelled points. Take it out of the folder.")
        options, cloud = (
            self._options,
            _read_whole(_SameFile(file.identity(), repr(file.hints), file)),
        )
        if not len(cloud):
            return cloud
        factor = log_uniform(*options.stretch, rng) if options.stretch else 1.0
        if options.density:
            wanted = log_uniform(*options.density, rng) * factor**2 * _area(cloud)
            cloud = cloud[rng.random(len(cloud)) < wanted / len(cloud)]
        cloud = planted(_window(cloud, options.points, rng), hard.builders(kinds), rng)
        if options.photogrammetry:
            cloud = _matched(cloud, rng)
        if options.relief:
            built = (
                np.mean(cloud.fields["classification"] == BUILDING) > 0.15
            )  # towns avoid mountains
            relief = options.relief * rng.uniform(0.05, 1) * (0.35 if built else 1)
            cloud = transplant(cloud, replace(Landform.draw(relief, rng), sea=False), rng)
        if options.turn or options.stretch:
            turn = factor * np.exp(2j * np.pi * rng.random() * options.turn)
            plan = (cloud.xyz[:, :2] - cloud.xyz[0, :2]) @ [turn, 1j * turn]
            cloud = PointCloud(
                np.column_stack([plan.real, plan.imag, cloud.xyz[:, 2]]), cloud.fields
            )
        return _noisy(hard.altered(cloud, kinds, rng), options.strays, rng)


@dataclass(frozen=True)
class _SameFile:
    """A file as the key of a cache."""

    identity: str
    hints: str
    file: Source = field(compare=False)


@lru_cache(1)  # the copies of a file come one after another
def _read_whole(key: _SameFile) -> PointCloud:
    cloud = concatenate_clouds(key.file.chunks([*_FIELDS, "withheld"], 1))
    cloud = cloud[cloud.fields.get("withheld", np.zeros(len(cloud))) == 0]
    return cloud[finite_points(cloud.xyz)]


def _area(cloud: PointCloud) -> float:
    return 25.0 * len(group_by_square(cloud.xyz, 5.0).counts)


def _window(cloud: PointCloud, points: int, rng: Rng) -> PointCloud:
    """A square around a random point, with about so many points."""
    if len(cloud) <= points:
        return cloud
    x, y = np.abs(cloud.xyz[:, :2] - cloud.xyz[rng.integers(len(cloud)), :2]).T
    distance = np.maximum(x, y)
    return cloud[distance <= np.partition(distance, points)[points]]


def _matched(cloud: PointCloud, rng: Rng) -> PointCloud:
    """Simulated photogrammetry of as much of the cloud as gives the usual number of points."""
    density = log_uniform(*_MATCHED_DENSITY, rng)
    points = int(len(cloud) * _MATCHED_POINTS / density / _area(cloud))
    return photogrammetric(_window(cloud, points, rng), density, rng)


class _GeneratedReader(Reader):
    """A reader of points that are made on first use.

    Its identity needs no points, so a sample that is in the cache is not made again.
    """

    format, fields = "simulated points", _FIELDS

    def __init__(self, name: str, identity: str, make: Callable[[], PointCloud]) -> None:
        self.name, self._identity, self._make = name, identity, make

    def crs(self) -> Crs:
        return Crs(units=Units())

    def identity(self) -> str:
        return self._identity

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        return self._points.chunks(fields, threads)

    @cached_property
    def _points(self) -> MemoryReader:
        return MemoryReader(self._make())


def _generated(
    name: str, recipe: object, make: Callable[[Rng], PointCloud], source: str = ""
) -> Part:
    seed = hashlib.sha256(repr(recipe).encode()).digest()
    identity = f"{_code_digest()} {seed.hex()} {source}"
    reader = _GeneratedReader(name, identity, lambda: make(np.random.default_rng(list(seed))))
    return Part(Source(reader, ReadOptions.of("m", up="z")))


@cache
def _code_digest() -> str:
    modules = [Path(__file__), *sorted(Path(simulated.__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in modules)).hexdigest()


def _follows_las(config: DatasetConfig) -> bool | None:
    """Whether the run takes this dataset's codes as LAS does; None while it has no classes."""
    classes = validate(SegmentationData, {"classes": config.classes}).classes
    return config.entry.scheme(Classes.of(classes)).follows_las if classes else None


def _seed(split: str) -> int:
    return 0 if split in PHASES else SPLITS.index(split)


def _noisy(cloud: PointCloud, most: float, rng: Rng) -> PointCloud:
    return with_strays(cloud, most * rng.random() ** 2, rng) if most else cloud
