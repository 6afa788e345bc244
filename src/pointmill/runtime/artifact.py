"""From the path that a user gives to the model that it stands for."""

import hashlib
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pointmill.errors import ModelError, reading_path
from pointmill.runtime.archives import is_archive, unpack
from pointmill.runtime.bundle import Bundle, is_bundle
from pointmill.runtime.forms import Form, Format, forms_in, forms_of

_DEEPEST = 4
_KNOWN = (
    "Give a bundle, a run folder, aerial, or an ONNX, Paddle, OpenVINO, SavedModel, TFLite, TVM, "
    "XGBoost or LightGBM model."
)


class _TemporaryFolder:
    """A folder that lasts as long as something refers to it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="pointmill-model-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


@dataclass(frozen=True)
class Artifact:
    """A model on disk, in each of its forms: a bundle, or the files of another tool."""

    path: Path  # as given
    folder: Path  # where its files are
    forms: tuple[Form, ...]  # the preferred one first; none if the format is not one of ours
    bundle: Bundle | None = None
    scratch: _TemporaryFolder | None = field(default=None, repr=False)

    @classmethod
    def open(cls, path: Path) -> "Artifact":
        """Find the model in a file, a folder or an archive, or by the name of a built-in one."""
        with reading_path(path):
            scratch = _TemporaryFolder() if is_archive(path) else None
            if scratch:
                unpack(path, scratch.folder)
            location = scratch.folder if scratch else path
            for _ in range(_DEEPEST):
                if is_bundle(location):
                    bundle = Bundle.open(location)
                    form = Form(Format.ONNX, bundle.graph)
                    return cls(path, bundle.folder, (form,), bundle, scratch)
                if not location.exists():
                    raise ModelError(f"{path}: no such model. {_KNOWN}")
                if not location.is_dir():
                    return cls(path, location.parent, tuple(forms_of(location)))
                if (forms := forms_in(location)) or (inner := _inner_folder(location)) is None:
                    break
                location = inner
        return cls(path, location if forms or scratch else path, tuple(forms), None, scratch)

    @property
    def home(self) -> Path:
        """Its folder, or the archive that it came from."""
        return self.path if self.scratch else self.folder

    def require_forms(self) -> None:
        if not self.forms:
            raise ModelError(f"{self.path}: no model of a known format is here. {_KNOWN}")

    def require_bundle(self) -> Bundle:
        if self.bundle is None:
            raise ModelError(f"{self.path}: not a bundle. Give a bundle, a run folder, or aerial.")
        return self.bundle

    def name_of(self, form: Form) -> Path:
        """The path of a form to show in messages: the archive's, if it was unpacked."""
        return self.path if self.scratch else form.file

    @cached_property
    def digest(self) -> str:
        if self.bundle:
            return self.bundle.digest
        digest = hashlib.sha256()
        for path in sorted({path for form in self.forms for path in form.files}):
            with reading_path(path), path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()


def _inner_folder(folder: Path) -> Path | None:
    """The only folder inside or, as in TensorFlow Serving, the highest numbered one."""
    inner = [p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__"))]
    inner = [path for path in inner if path.name != "code"]  # SageMaker's handler scripts
    if inner and all(path.name.isdecimal() for path in inner):
        return max(inner, key=lambda path: int(path.name))
    return inner[0] if len(inner) == 1 else None
