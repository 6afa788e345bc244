"""What an int8 bundle cost and gained, beside its original."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pointmill.errors import ModelError
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import add_metrics
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.probes import enlarged_probe
from pointmill.runtime.session import Session, candidates_for
from pointmill.runtime.trials import integer_instructions, time_sessions
from pointmill.threads import allowed_cores

SIDES = ("float32", "int8")

_MOST_LOST = 1.0  # points of the validation score


def record_tradeoff(original: Path, quantized: Path) -> None:
    """Compare score, size and speed, and save that as the int8 bundle's metric `quantization`."""
    artifacts = [Artifact.open(path) for path in (original, quantized)]
    bundles = [artifact.require_bundle() for artifact in artifacts]
    log.info("Timing both models")
    sample = enlarged_probe(bundles[1])
    setup = Setup(Device("cpu"), allowed_cores())
    seconds = {}
    of_float = {candidate.name: candidate for candidate in candidates_for(artifacts[0])}
    for pair in ((of_float[own.name], own) for own in candidates_for(artifacts[1])):
        if pair[0].info.installed and "cpu" in pair[0].info.devices:
            try:
                sessions = [Session(a, c, setup) for a, c in zip(artifacts, pair, strict=True)]
            except ModelError as error:
                log.warning("%s", error)
                continue
            seconds[pair[0].name] = dict(
                zip(SIDES, time_sessions(sessions, [sample], 3), strict=True)
            )
    sizes = [bundle.graph.stat().st_size for bundle in bundles]
    table: dict[str, Any] = {
        "score": bundles[1].manifest.metrics["validation"]["scores"],
        "bytes": dict(zip(SIDES, sizes, strict=True)),
        "seconds": seconds,
        "threads": setup.threads,
        "instructions": integer_instructions(),
    }
    add_metrics(bundles[1], quantization=table)
    if (lost := table["score"]["float32"] - table["score"]["int8"]) > _MOST_LOST:
        log.warning(
            "int8 costs %.1f points. Train it for longer with --mode qat, or lower "
            "quantization.tolerance.",
            lost,
        )
    if slower := [name for name, times in seconds.items() if times["int8"] >= times["float32"]]:
        log.warning(
            "int8 is no faster on %s here, with %s.", " or ".join(slower), table["instructions"]
        )
    if "onnxruntime" not in slower and (fused := of_float.get("fused")):  # it takes no int8
        rivals = zip(artifacts, (fused, candidates_for(artifacts[1])[0]), strict=True)
        sessions = [Session(a, c, replace(setup, threads=1)) for a, c in rivals]
        exact, rounded = time_sessions(sessions, [sample], 3)
        if exact <= rounded:
            log.warning("int8 is no faster here than the original on the fused engine.")
