"""The detection demo: the whole job on simulated drives."""

from pathlib import Path

import pointmill
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.formats import write
from pointmill.formats.boxes.plain import as_table
from pointmill.formats.spreadsheet import write_table
from pointmill.outputs import Output
from pointmill.predict.predictor import Predictor
from pointmill.progress import log
from pointmill.training.task import DATA, Demo

_SPLITS = ["train"] * 40 + ["val"] * 8 + ["test"] * 16
_STEPS = 150


def output_names() -> list[str]:
    """The files that the demo writes, beside those of a run."""
    scans = [f"{DATA}/{split}/scan_{number:02}" for number, split in enumerate(_SPLITS)]
    return [*(scan + end for scan in scans for end in (".pcd", ".csv")), "boxes.json", "boxes.png"]


def run_demo(data: Path, folder: Path, device: str | None) -> Demo:
    log.info("Simulating %d scans in %s", len(_SPLITS), data)
    for number, split in enumerate(_SPLITS):
        cloud, boxes = simulate_drive(number)
        write(scan := data / split / f"scan_{number:02}.pcd", cloud)
        write_table(Output.unrecorded(scan.with_suffix(".csv")), as_table(boxes))
    run = pointmill.train(data, out=folder, steps=_STEPS, device=device, overwrite=True)
    evaluation = pointmill.evaluate(run.model_dir, data / "test", device=device)
    result = next(Predictor(run.model_dir, device=device)(scan))
    boxes = result.save(folder / "boxes.json")
    picture = result.save(folder / "boxes.png")
    return Demo(evaluation, boxes, picture, run.report)
