"""The inputs of a batch, which may be addresses, lists of files and EPT sets beside local files."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from pointmill.addresses import Address, is_address
from pointmill.errors import FormatError, PointmillError
from pointmill.formats import open_cloud, vpc
from pointmill.formats.finding import find_clouds, some_names
from pointmill.formats.las.file import LasFile
from pointmill.formats.remote.places import Place, require_remote
from pointmill.formats.source import ReadOptions, Source
from pointmill.formats.table import is_copc_name, is_ept_name
from pointmill.progress import notice

_LAS = ".las", ".laz"


@dataclass(frozen=True)
class Input:
    place: Place
    listing: vpc.Listing | None = None

    @property
    def path(self) -> Path:
        return self.place.path if self.is_remote else self.place  # type: ignore[union-attr,return-value]

    @property
    def is_remote(self) -> bool:
        return isinstance(self.place, Address)

    def open(self, hints: ReadOptions, store: Path) -> Source:
        """Open it. What is fetched of it waits in `store`."""
        if is_ept_name(self.path):
            from pointmill.formats.ept import EptSet

            return Source(EptSet(self.place, store), hints)
        if isinstance(self.place, Path):
            return open_cloud(self.place, hints)
        if self.path.suffix.lower() not in _LAS:
            raise FormatError(
                f"{self.place}: an address must end in .las, .laz, .vpc or ept.json, "
                "before any query."
            )
        require_remote(self.place)
        from pointmill.formats.remote.file import RemoteFile

        source = Source(LasFile(original := RemoteFile(self.place, store), None), hints)
        source.georeference, source.reader.layout  # type: ignore[attr-defined]  # noqa: B018
        original.forget_index()
        return source


def find_inputs(inputs: Iterable[str | os.PathLike[str]], results: bool = False) -> list[Input]:
    """As `find_clouds`, with the files of virtual point clouds and of folders in S3."""
    found: dict[str, Input] = {}
    for is_plain, group in groupby(inputs, _is_plain):
        paths = map(Input, find_clouds(group, results=results)) if is_plain else None
        for own in paths or (own for given in group for own in _expanded(given)):
            name = own.place.name if own.is_remote else os.path.realpath(own.path)
            if found.setdefault(name, own).place != own.place and own.is_remote:
                raise PointmillError(
                    f"{name} is given twice, with different queries. Results are named after the "
                    "part before the query, so run them apart."
                )
    return list(found.values())


def _is_plain(given: str | os.PathLike[str]) -> bool:
    path = Path(given)
    is_listed = path.suffix.lower() in vpc.SUFFIXES or is_ept_name(path)
    return not (is_address(given) or is_listed or os.path.isfile(path / "ept.json"))  # noqa: PTH113


def _expanded(given: str | os.PathLike[str]) -> Iterator[Input]:
    own = Input(Address.of(given) if is_address(given) else Path(given))
    place, suffix = own.place, own.path.suffix.lower()
    if isinstance(place, Address):
        require_remote(place)
    if (
        isinstance(place, Address)
        and place.is_s3
        and ("*" in place.name or not _has_type(own.path))
    ):
        yield from map(Input, _in_bucket(place))
    elif suffix in vpc.SUFFIXES:
        yield from (Input(*listed) for listed in vpc.read_vpc(place))
    else:
        yield Input(place / "ept.json") if isinstance(place, Path) and place.is_dir() else own


def _has_type(path: Path) -> bool:
    return path.suffix.lower() in (*_LAS, *vpc.SUFFIXES) or is_ept_name(path)


def _in_bucket(folder: Address) -> list[Address]:
    from pointmill.formats.remote import s3

    listed = s3.listed(folder)
    if sets := [own for own in listed if is_ept_name(own.path)]:
        return sets
    files = {own.path: own for own in listed if own.path.suffix.lower() in _LAS}
    copc = {path.with_suffix("").with_suffix("") for path in files if is_copc_name(path)}
    if twins := [path for path in files if path.with_suffix("") in copc]:
        notice("Passing over files that have a COPC of their name: %s", some_names(twins))
    if not files:
        raise PointmillError(f"{folder}: it has no .las, .laz or ept.json. Check the address.")
    return [own for path, own in files.items() if path not in twins]
