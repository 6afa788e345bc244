"""Dependencies that an install may lack, and how to add them."""

import ctypes
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from importlib.util import find_spec

from pointmill.errors import PointmillError

_MODULES = {
    "train": ("torch", "onnx", "onnxscript", "tensorboard", "jinja2", "matplotlib"),
    "cameras": ("timm",),
    "bags": ("rosbags",),
    "report": ("jinja2", "matplotlib"),
    "products": ("contourpy", "rasterio", "pyogrio", "jinja2", "matplotlib"),
    "fixes": ("pyogrio",),
    "view": ("starlette", "uvicorn", "matplotlib", "pyogrio"),
    "serve": ("starlette", "uvicorn", "httptools", "prometheus_client"),
    "remote": ("requests", "botocore"),
    "dask": ("distributed",),
}
# Numba and onnxruntime link to these, and neither their wheels nor Python's installer has them.
_VISUAL_CPP = ("msvcp140.dll", "msvcp140_1.dll")
_GET_VISUAL_CPP = (
    "Install the latest Visual C++ Redistributable, from "
    "https://learn.microsoft.com/cpp/windows/latest-supported-vc-redist"
)


def require(extra: str, purpose: str, modules: Iterable[str] = ()) -> None:
    """Check that an extra's `modules`, or all of them, are installed; if not, say how."""
    if missing := [module for module in modules or _MODULES[extra] if find_spec(module) is None]:
        raise PointmillError(
            f"{purpose} needs {', '.join(missing)}, which this install lacks. "
            f"Run: {install_command(extra)}"
        )


def install_command(extra: str) -> str:
    """The pip command for an extra, from this copy's origin (PEP 610), as it is not on PyPI."""
    origin = json.loads(distribution("pointmill").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return f'pip install ".[{extra}]" (in a clone of pointmill)'
    scheme = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
    return f'pip install "pointmill[{extra}] @ {scheme}{origin["url"]}"'


@contextmanager
def explaining_missing_dlls() -> Iterator[None]:
    """Report a library that does not load on Windows, for want of the Visual C++ runtime."""
    try:
        yield
    except (ImportError, OSError) as error:  # ctypes raises the second, in llvmlite and PyTorch
        if sys.platform != "win32" or isinstance(error, ModuleNotFoundError):
            raise
        if missing := [name for name in _VISUAL_CPP if not _loads(name)]:
            cause = f"Windows lacks Microsoft's Visual C++ runtime ({', '.join(missing)})."
        elif "DLL load failed" in str(error):
            cause = f"{str(error).rstrip('. ')}. Microsoft's Visual C++ runtime may be too old."
        else:
            raise
        raise PointmillError(f"{cause} {_GET_VISUAL_CPP}") from error


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
