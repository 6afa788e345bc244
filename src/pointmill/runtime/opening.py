"""Getting a model onto its first engine, or saying why not and what would work."""

from pointmill.errors import ModelError
from pointmill.extras import install_command
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.session import Candidate, OpeningError, Session


def open_first(
    artifact: Artifact, candidates: list[Candidate], setup: Setup
) -> tuple[Candidate, Session, str]:
    """On the first installed engine that can run it, with the reason for that one."""
    suitable = _on_device(artifact, candidates, setup.device)
    failures: list[OpeningError] = []
    for candidate in [c for c in suitable if c.row.installed] or suitable[:1]:
        try:
            session = Session(artifact, candidate, setup)
        except OpeningError as failure:
            failures.append(failure)
            continue
        if not failures:
            alone = sum(other.row.installed for other in suitable) == 1
            reason = "no other installed engine takes this model" if alone else "it is the default"
        else:
            reason = " ".join(failure.cause for failure in failures).rstrip(".")
            log.info("Running on %s: %s.", candidate.name, reason)
        return candidate, session, reason
    causes = list(dict.fromkeys(failure.cause for failure in failures))
    absent = [c.name for c in suitable[1:] if not c.row.installed]
    causes += [f"{name} also takes this format: {install_command(name)}" for name in absent]
    raise ModelError(" ".join([str(failures[0]), *causes[1:]])) from failures[0].__cause__


def open_named(
    artifact: Artifact, candidates: list[Candidate], name: str, setup: Setup
) -> tuple[Candidate, Session]:
    others = " or ".join(c.name for c in candidates if c.name != name and "cpu" in c.row.devices)
    candidate = next((c for c in candidates if c.name == name), None)
    if candidate is None:
        formats = " or ".join(form.format for form in artifact.forms)
        raise ModelError(f"{artifact.path}: {name} does not take {formats} models. Use {others}.")
    if setup.device.kind not in ("auto", *candidate.row.devices):
        able = " or ".join(c.name for c in _on_device(artifact, candidates, setup.device))
        raise ModelError(f"{artifact.path}: {name} cannot run on {setup.device}. Use {able}.")
    try:
        return candidate, Session(artifact, candidate, setup)
    except OpeningError as failure:
        remedy = f"\nOr choose {others}, which also takes this model." if others else ""
        raise ModelError(f"{failure}{remedy}") from failure.__cause__


def _on_device(artifact: Artifact, candidates: list[Candidate], device: Device) -> list[Candidate]:
    kind = "cpu" if device.kind == "auto" else device.kind
    if suitable := [candidate for candidate in candidates if kind in candidate.row.devices]:
        return suitable
    raise ModelError(
        f"{artifact.path}: no engine runs {artifact.forms[0].format} models on {device}. "
        "Use the CPU."
    )
