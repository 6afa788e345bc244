"""The settings of a delivery: its options, over those of a job file."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import create_model
from pydantic.fields import FieldInfo

from pointmill.addresses import Address, is_address
from pointmill.collection.scope import names_file
from pointmill.collection.water.choice import WORDS
from pointmill.config.documents import line_of, read_yaml
from pointmill.config.settings import S, Settings, validate
from pointmill.errors import PointmillError
from pointmill.products.points import PointOptions
from pointmill.products.product import (
    LayerFormat,
    Names,
    Product,
    SharedOptions,
    checked_by,
    option,
    parse_names,
)
from pointmill.products.qa.limits import built_in_name
from pointmill.products.table import PRODUCTS, load

_USUAL = "points,dtm,dsm,chm,hillshade,footprints,trees,qa"
_WORDS = {"model": ("aerial", "none"), "water": WORDS}  # any other value is a path
_OF_ONE_RUN = "threads", "scheduler", "overwrite"  # they change no result, so no job keeps them


class General(SharedOptions):
    """The options of a delivery that belong to no one product."""

    product: Annotated[Names, checked_by(lambda names: _names(names))] = option(
        _USUAL, "NAME,...", "What to make."
    )
    model: str | Path = option(
        "aerial", "MODEL", "A bundle, a run folder, aerial, or none for the files' own classes."
    )
    layer_format: LayerFormat = "gpkg"
    engine: str = option("auto", "NAME", "What runs the network: onnxruntime, openvino, ...")
    device: str = option("auto", "NAME", "Where the network runs: cpu, cuda or cuda:1.")
    tile_size: float | None = option(None, "METRES", "Side of the network's tiles.")


class _Places(Settings):
    inputs: str | list[str] | None = None
    out: str | None = None


@dataclass(frozen=True)
class Order:
    inputs: list[str]
    out: Path
    values: Mapping[str, Any]  # of the options that were set, and the sections

    @classmethod
    def of(cls, job: Path | None, given: Mapping[str, Any]) -> "Order":
        """`given` has the options that the user named, with `inputs` and `out`."""
        saved = _read_job(job) if job else {}
        inputs, out = (given.get(key) or saved.get(key) for key in ("inputs", "out"))
        if not inputs or not out:
            raise PointmillError("A delivery needs its inputs and --out, or a --job that has them.")
        validate(_job_settings(), {k: v for k, v in given.items() if k not in _Places.model_fields})
        values = {key: value for key, value in {**saved, **given}.items() if key in options()}
        for name, _ in _sections():
            own = (saved.get(name) or {}).items()
            kept = {k: v for k, v in own if _at_top(name, k) not in given}
            values[name] = kept | dict(given.get(name) or {})
        listed: Any = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        order = cls([*map(os.fspath, listed)], Path(out), values)
        if given.get("spec") and "qa" not in order.names:
            raise PointmillError("--spec is for the product qa. Add that to --product.")
        return order

    @property
    def general(self) -> General:
        return self._settings(General)

    @property
    def names(self) -> tuple[str, ...]:
        return _names(self.general.product)

    @property
    def points(self) -> PointOptions:
        return self._settings(PointOptions, "points")

    def products(self) -> Iterator[tuple[Product, Path]]:
        """Each product but the points, with its place."""
        for name in (name for name in self.names if name != "points"):
            command, place, fixed = _deliverables()[name]
            fixed = {k: self._placed(v) if isinstance(v, Path) else v for k, v in fixed.items()}
            yield self._settings(load(command), command, name, **fixed), self._placed(Path(place))

    def to_dict(self, more_inputs: Iterable[Path] = ()) -> dict[str, Any]:
        """Every setting, as a job file in `out` holds them. A section has only what differs."""
        job = {
            "inputs": [_plain("inputs", own) for own in (*self.inputs, *more_inputs)],
            "out": ".",
        }
        every = {key: field.default for key, field in options().items()} | dict(self.values)
        wanted = {key: value for key, value in every.items() if value != {} or key in self.names}
        return (
            job
            | {k: _plain(k, v) for k, v in wanted.items() if k not in _OF_ONE_RUN}
            | {"product": [*self.names]}
        )

    def _placed(self, place: Path) -> Path:
        is_layer = place.suffix == ".gpkg"
        return self.out / (
            place.with_suffix(f".{self.general.layer_format}") if is_layer else place
        )

    def _settings(self, kind: type[S], *sections: str, **fixed: Any) -> S:
        names = {_at_top(next(iter(sections), ""), key): key for key in kind.model_fields}
        top = {names[name]: value for name, value in self.values.items() if name in names}
        layers = top, *(self.values[name] for name in sections if kind.model_fields)
        own = {k: v for layer in layers for k, v in layer.items() if k in kind.model_fields}
        return validate(kind, own | fixed)


def _names(given: Names) -> tuple[str, ...]:
    return parse_names(given, ["points", *_deliverables()])


@cache
def options() -> dict[str, FieldInfo]:
    """The options of `deliver`: its own, and those of every product."""
    general = dict(General.model_fields)
    first = {name: general.pop(name) for name in ("product", "model")}
    return first | {_at_top(s, n): f for s, own in _sections() for n, f in own.items()} | general


def _at_top(section: str, key: str) -> str:
    """The name that a section's setting has as an option, and at the top of a job."""
    return load(section).RENAMED.get(key, key) if section in PRODUCTS else key


@cache
def _deliverables() -> dict[str, tuple[str, str, Mapping[str, Any]]]:
    """For each product that can be ordered: its command, its place, and its fixed options."""
    found = ((command, load(command).in_delivery(command)) for command in PRODUCTS)
    return {name: (command, *own) for command, places in found for name, own in places.items()}


def _sections() -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    yield "points", PointOptions.model_fields
    for name, (command, _, fixed) in _deliverables().items():
        fields = {key: own for key, own in load(command).model_fields.items() if key not in fixed}
        if fields:  # `water` has none, and its name is that of an option
            yield from dict.fromkeys([command, name], fields).items()


@cache
def _job_settings() -> type[Settings]:
    def model(name: str, base: type[Settings], fields: Mapping[str, FieldInfo], **more: Any) -> Any:
        more |= {key: (field.annotation, field) for key, field in fields.items()}
        return create_model(name, __base__=base, **more)

    sections = {name: (model(name, Settings, own) | None, None) for name, own in _sections()}
    return model("Job", _Places, options(), **sections)


def _read_job(path: Path) -> dict[str, Any]:
    """The settings of a job file, with its paths taken from the file's folder."""
    if not isinstance(job := read_yaml(path), Mapping):
        raise PointmillError(
            f"{path}: this is no job. Write lines such as `product: [dtm, trees]`."
        )

    def placed(key: str, value: Any) -> Any:
        if isinstance(value, Mapping) and key != "map_codes":
            return {(own := str(k).replace("-", "_")): placed(own, v) for k, v in value.items()}
        if key in ("inputs", "before") and isinstance(value, list):
            return [placed(key, item) for item in value]
        is_local = isinstance(value, str) and _is_path(key, value) and not is_address(value)
        return str(path.parent / value) if is_local else value

    settings: dict[str, Any] = placed("", job)
    validate(_job_settings(), settings, lambda key: f"{path}, line {line_of(path, key)}: ")
    return settings


def _is_path(key: str, value: object) -> bool:
    is_file = key in options() and options()[key].title == "FILE"
    if key in _WORDS:
        return str(value) not in _WORDS[key]
    if key == "spec":
        return not built_in_name(value)
    if key in ("area", "grid"):
        return names_file(value)
    return is_file or key in _Places.model_fields


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(name, own) for name, own in value.items()}
    if key == "before" and isinstance(value, list | tuple):
        return [_plain(key, own) for own in value]
    if isinstance(value, str | os.PathLike) and is_address(value):
        return Address.of(value).name
    if value is not None and _is_path(key, value):
        return os.path.abspath(value)  # noqa: PTH100 (it does not follow links)
    if isinstance(value, list | tuple):
        return list(value)
    return value if isinstance(value, str | int | float | None) else str(value)
