"""What `pointmill inspect` says about a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pointmill.formats.finding import clouds_in, is_cloud
from pointmill.predict.deployment import Deployment
from pointmill.predict.package import Package
from pointmill.runtime.archives import is_archive
from pointmill.runtime.bundle import Bundle, is_built_in, is_bundle
from pointmill.runtime.engines.table import AUTO
from pointmill.runtime.forms import COMPILED_FORMATS, Format, format_of
from pointmill.runtime.session import candidates_for
from pointmill.tasks import TASKS, get_task


def find_model(path: Path) -> Package | None:
    """None for what is better taken for a cloud, a dataset or a config."""
    if is_bundle(path):
        return None if is_built_in(path) and path.exists() else Package.open(path)
    if not path.exists() or (is_cloud(path) and format_of(path) is not Format.LIGHTGBM):
        return None
    package = Package.open(path)
    forms = package.artifact.forms
    if is_archive(path):
        package.artifact.require_forms()
    own = {file for form in forms for file in form.files}
    return package if forms and not (path.is_dir() and set(clouds_in(path)) - own) else None


def describe_model(package: Package, trust: bool) -> dict[str, Any]:
    artifact, candidates = package.artifact, candidates_for(package.artifact)
    form, usable = candidates[0].form, [c for c in candidates if "cpu" in c.row.devices]
    description: dict[str, Any] = {
        "kind": "model",
        "task": package.task,
        "format": ", ".join(form.format for form in artifact.forms),
        "model_hash": artifact.digest,
        "bytes": sum(file.stat().st_size for file in form.files),
        "engines": [c.name for c in usable if c.row.installed],
        "engines_not_installed": [c.name for c in usable if not c.row.installed],
    }
    if artifact.bundle:
        return description | _bundle(artifact.bundle)
    if name := package.config.at("Global.model_name"):
        description["name"] = name
    if form.format in COMPILED_FORMATS and not trust:
        return description | {"note": "Opening it runs its code. Add --trust to see its inputs."}
    runner = Deployment.of(package, "cpu", engine=AUTO, trust=trust).open()
    tensors = {"inputs": runner.inputs, "outputs": runner.outputs}
    return description | {side: list(map(asdict, found)) for side, found in tensors.items()}


def _bundle(bundle: Bundle) -> dict[str, Any]:
    manifest, details = bundle.manifest, bundle.manifest.spec
    if manifest.task in TASKS:
        details = get_task(manifest.task).spec.of(bundle).description()
    return {"made_by": manifest.made_by, **details, "metrics": manifest.metrics}
