"""`Simulated` and `Varied`, whose samples are made when they are first read."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat

from pointmill.cloud import PointCloud, finite_points
from pointmill.config.classes import BUILDING, Classes
from pointmill.config.data import PHASES, SPLITS
from pointmill.config.settings import Settings, Share, validate
from pointmill.crs import Crs, Units
from pointmill.datasets import simulated
from pointmill.datasets.entries import DatasetConfig
from pointmill.datasets.samples import Part
from pointmill.datasets.simulated.scanner import Sensor, scan, with_strays
from pointmill.datasets.simulated.scenes import Style, random_scene
from pointmill.datasets.simulated.terrain import Landform, Rng, log_uniform
from pointmill.datasets.simulated.transplant import transplant
from pointmill.errors import LabelError, PointmillError
from pointmill.formats.memory import MemoryReader
from pointmill.formats.protocol import Reader
from pointmill.formats.source import Hints, Source
from pointmill.segmentation.config import SegmentationData
from pointmill.segmentation.datasets.folder import Folder

_FIELDS = ("intensity", "return_number", "number_of_returns", "classification")
_PULSES, _WIDEST_SCENE = 110_000, 450
_MOST_POINTS = 250_000  # that a copy of a real file keeps

_Density = Annotated[float, Field(ge=0.001, le=1000)]


class _Simulation(Settings):
    scenes: int = Field(default=50, ge=1, le=100_000)
    density: tuple[_Density, _Density] = (0.15, 30)  # pulses per square metre
    rugged: bool = False
    plan_error: float | None = Field(default=None, gt=0, le=100)  # the most, in metres
    strays: Share = 0.004  # the most noise, as a fraction of the points


class _Variation(Settings):
    copies: int = Field(default=1, ge=1, le=10_000)
    density: tuple[PositiveFloat, PositiveFloat] | None = None  # to thin to
    relief: float = Field(
        default=0, ge=0, le=100
    )  # the steepest usual gradient of the terrain that is added
    strays: Share = 0.004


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
        return _generated(f"simulated scene {index}", recipe, self._scene)

    def _scene(self, rng: Rng) -> PointCloud:
        density = log_uniform(*self._options.density, rng)
        style = Style.rugged(rng) if self._options.rugged else Style.draw(rng)
        scene = random_scene(min(np.sqrt(_PULSES / density), _WIDEST_SCENE), rng, style)
        sensor = Sensor.draw(density, rng)
        if most := self._options.plan_error:
            sensor = replace(sensor, plan_error=most * rng.uniform(0.2, 1))
        cloud = scan(scene, density, rng, sensor)
        return _noisy(cloud, self._options.strays, rng)


class Varied:
    """Copies of a folder's files: thinned, moved onto other terrain, and with noise added."""

    def __init__(self, cfg: Any, split: str) -> None:
        config = DatasetConfig.of(cfg)
        self._options = validate(_Variation, config.entry.options)
        plain = replace(config, entry=config.entry.model_copy(update={"options": {}}))
        self._files = Folder(plain, split)
        self.paths = self._files.paths
        self._las = _follows_las(config)

    def __len__(self) -> int:
        return len(self._files) * self._options.copies

    def __getitem__(self, index: int) -> Part:
        copy, number = divmod(range(len(self))[index], len(self._files))
        part = self._files[number]
        if (part.start, part.stop) != (0, 1):
            raise PointmillError(
                f"{part.file.path.parent}: Varied needs a train/ and a val/ folder."
            )
        adds_las = self._options.strays or self._options.relief
        if self._las is False and adds_las:
            raise PointmillError(
                f"{part.file.path.parent}: Varied adds noise and terrain by LAS codes, and the "
                "classes have others. Set its options strays and relief to 0."
            )
        if self._las is None and part.file.label_field and not part.file.has_las_codes:
            raise PointmillError(f"{part.file.name}: its codes are its own. Name data.classes.")
        recipe = [
            self._options.model_dump(exclude={"copies"}),
            part.file.path.name,
            part.file.count,
            copy,
        ]
        identity = part.file.identity() + repr(part.file.hints)
        return _generated(
            f"copy {copy} of {part.file.name}", recipe, partial(self._vary, part.file), identity
        )

    def _vary(self, file: Source, rng: Rng) -> PointCloud:
        if not (file.label_field and file.count):
            raise LabelError(f"{file.name}: it has no labelled points. Take it out of the folder.")
        options, chunks = self._options, list(file.chunks([*_FIELDS, "withheld"], 1))
        columns = {n: np.concatenate([c.fields[n] for c in chunks]) for n in chunks[0].fields}
        cloud = PointCloud(np.concatenate([chunk.xyz for chunk in chunks]), columns)
        cloud = cloud[columns.get("withheld", np.zeros(len(cloud))) == 0]
        cloud = cloud[finite_points(cloud.xyz)]
        if options.density:
            area = 25 * len(np.unique(cloud.xyz[:, :2] // 5 @ [1, 1j]))
            cloud = cloud[
                rng.random(len(cloud)) < log_uniform(*options.density, rng) * area / len(cloud)
            ]
        if len(cloud) > _MOST_POINTS:
            distance = np.abs(cloud.xyz[:, :2] - cloud.xyz[rng.integers(len(cloud)), :2]).max(
                axis=1
            )
            cloud = cloud[distance <= np.partition(distance, _MOST_POINTS)[_MOST_POINTS]]
        if options.relief:
            built = (
                np.mean(cloud.fields["classification"] == BUILDING) > 0.15
            )  # towns avoid mountains
            relief = options.relief * rng.uniform(0.05, 1) * (0.35 if built else 1)
            cloud = transplant(cloud, replace(Landform.draw(relief, rng), sea=False), rng)
        return _noisy(cloud, options.strays, rng)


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
    return Part(Source(reader, Hints.of("m", up="z")))


@cache
def _code_digest() -> str:
    modules = [Path(__file__), *sorted(Path(simulated.__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in modules)).hexdigest()


def _follows_las(config: DatasetConfig) -> bool | None:
    """Whether the run takes this dataset's codes as LAS does; None while it has no classes."""
    classes = validate(SegmentationData, {"classes": config.classes}).classes
    return config.entry.scheme(Classes.of(classes)).follows_las if classes else None


def _seed(split: str) -> int:
    return 0 if split in PHASES else SPLITS.index(split)


def _noisy(cloud: PointCloud, most: float, rng: Rng) -> PointCloud:
    return with_strays(cloud, most * rng.random() ** 2, rng) if most else cloud
