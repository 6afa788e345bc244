"""The whole job on simulated data, with nothing to download."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pointmill import extras
from pointmill.config.loading import read_request
from pointmill.config.stacking import experiment_kind
from pointmill.pipelines.run import CONFIG, require_free


@dataclass(frozen=True)
class Demo:
    evaluation: Any
    result: Path  # for one of the test files
    picture: Path
    report: Path


def run_demo(task: str, folder: Path, device: str | None) -> Demo:
    """It may replace an earlier demo of the same task, and no other run."""
    extras.require("train", "The demo")
    experiment_kind(task)
    data, config = folder / "simulated", folder / CONFIG
    earlier = read_request(config, {}, ()) if config.is_file() else None
    ours = earlier and (earlier.task, earlier.at("data.path")) == (task, str(data.resolve()))
    require_free(folder, overwrite=bool(ours))
    demo: Demo = import_module(f"{__package__}.{task}.demo").run_demo(data, folder, device)
    return demo
