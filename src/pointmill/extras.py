"""Optional dependencies, and the command that installs a missing one."""

import json
from collections.abc import Iterable
from importlib.metadata import distribution
from importlib.util import find_spec

from pointmill.errors import PointmillError

_MODULES = {
    "train": ("torch", "onnx", "onnxscript", "scipy", "tensorboard", "jinja2", "matplotlib"),
    "report": ("jinja2", "matplotlib"),
    "view": ("viser", "matplotlib"),
    "dask": ("distributed",),
}


def require(extra: str, purpose: str, modules: Iterable[str] = ()) -> None:
    """Raise, with the install command, unless these modules of `extra`, or all, are there."""
    if missing := [module for module in modules or _MODULES[extra] if find_spec(module) is None]:
        raise PointmillError(
            f"{purpose} needs {', '.join(missing)}, which this install lacks. "
            f"Run: {install_command(extra)}"
        )


def install_command(extra: str) -> str:
    """Names the path or URL that this copy came from (PEP 610): pointmill is not on PyPI."""
    origin = json.loads(distribution("pointmill").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return f'pip install ".[{extra}]" (in a clone of pointmill)'
    scheme = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
    return f'pip install "pointmill[{extra}] @ {scheme}{origin["url"]}"'
