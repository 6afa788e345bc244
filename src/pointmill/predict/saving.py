"""What the result of every task can do: print, and save as JSON, a picture or a table."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointmill.collection.targets import OutputGuard, PathLike, names_folder
from pointmill.errors import PointmillError
from pointmill.formats.drives.scan import TimedScan
from pointmill.outputs import Output
from pointmill.progress import log

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


@dataclass(frozen=True)
class InputOrigin:
    """Where one input of a call came from, with the guard on the outputs of that call."""

    path: Path | None  # None for one in memory
    number: int  # from 1
    claims: OutputGuard
    scan: TimedScan | None = None  # if `path` is a bag
    scan_stem: str = ""

    @classmethod
    def of(cls, given: object, number: int, claims: OutputGuard) -> "InputOrigin":
        """The origin of a path, which `claims` then protects, or of an object in memory."""
        if not isinstance(given, Path):
            return cls(None, number, claims)
        claims.protect(given)
        return cls(given, number, claims)

    def __str__(self) -> str:
        return self.scan.name if self.scan else str(self.path or f"Input {self.number}")

    @property
    def stem(self) -> str:
        return self.scan_stem or (self.path.stem if self.path else f"input{self.number}")

    def claim(self, target: Path, overwrite: bool, folder: Path | None = None) -> Output:
        """Claim an output, unless it would harm an input, another result or the user's work."""
        self.claims.claim(str(self), target)
        return Output.claim(target, overwrite=overwrite, source=self.path, folder=folder)


class Saveable(ABC):
    """A result that can be printed, and saved as JSON, a picture or a table.

    Each `save_to_` takes a file, or a folder, in which PaddleX's name `<input>_res` is used.
    For a scan of a bag, `scan` has its points, time and pose; otherwise it is None.
    """

    def __init__(self, origin: InputOrigin) -> None:
        self._origin, self.path, self.scan = origin, origin.path, origin.scan
        self.input_path = origin.path and str(origin.path)

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Plain values, as they are printed and saved as JSON."""

    @abstractmethod
    def _picture(self) -> "Image": ...

    @abstractmethod
    def _write_csv(self, output: Output) -> None: ...

    @property
    def json(self) -> dict[str, Any]:
        """`to_dict()` under the key `res`, as PaddleX has it."""
        return {"res": self.to_dict()}

    @property
    def img(self) -> dict[str, "Image"]:
        """The picture that `save_to_img` writes, under the key `res`."""
        return {"res": self._picture()}

    def __getitem__(self, key: str) -> Any:
        """Give a public attribute by name, since PaddleX's results are dicts."""
        if not isinstance(key, str) or key.startswith("_") or not hasattr(self, key):
            raise KeyError(key)
        return getattr(self, key)

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows, if there is anything to draw."""
        try:
            self._picture().save(stream := io.BytesIO(), "PNG")
        except PointmillError as error:
            log.warning("%s", error)
            return None
        return stream.getvalue()

    def print(self) -> None:
        print(self._as_json())

    def save_to_json(self, save_path: PathLike, *, overwrite: bool = False) -> Path:
        output = self._output(save_path, [".json"], overwrite)
        with output.open() as stream:
            stream.write(f"{self._as_json()}\n".encode(errors="backslashreplace"))
        return output.path

    def save_to_img(self, save_path: PathLike, *, overwrite: bool = False) -> Path:
        output = self._output(save_path, list(PICTURE_FORMATS), overwrite)
        picture = self._picture()
        with output.open() as stream:
            picture.save(stream, PICTURE_FORMATS[output.suffix])
        return output.path

    def save_to_csv(self, save_path: PathLike, *, overwrite: bool = False) -> Path:
        self._write_csv(output := self._output(save_path, [".csv"], overwrite))
        return output.path

    def _as_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False, allow_nan=False)

    def _output(self, path: PathLike, suffixes: Sequence[str], overwrite: bool) -> Output:
        target = Path(path)
        if names_folder(path):
            target /= f"{self._origin.stem}_res{suffixes[0]}"
        require_suffix(target, suffixes)
        return self._origin.claim(target, overwrite)


def require_suffix(target: Path, suffixes: Sequence[str]) -> None:
    if target.suffix.lower() not in suffixes:
        raise PointmillError(
            f"{target}: give a folder, or a name that ends in {', '.join(suffixes)}."
        )
