"""Training and prediction on a GPU, timed beside the CPU of the same machine.

All data is simulated. With `--device cpu` it tests only this script.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import pointmill
from benchmarks.measure import measure, print_header, print_machine, print_row
from pointmill.cloud import concatenate_clouds
from pointmill.datasets.simulated import simulate
from pointmill.formats import write
from pointmill.threads import allowed_cores
from pointmill.training.callbacks import Event
from tests.clouds import CLASSES, moved
from tests.drives import write_drives

_WARM_UP, _SECONDS = 8, 4  # steps, and then the time over which steps are counted
_COPIES = 6  # of the town, along each side of the survey


class _MeasuredError(Exception):
    """Ends a run without its validation and export."""


class Stopwatch:
    """A callback that counts the steps of a few seconds, and then ends the run."""

    def on_step(self, event: Event) -> None:
        if event.step <= _WARM_UP:
            self.began = time.perf_counter()
        elif (seconds := time.perf_counter() - self.began) > _SECONDS:
            self.rate = (event.step - _WARM_UP) / seconds
            raise _MeasuredError


def write_data(folder: Path) -> None:
    for seed, split in enumerate(["train"] * 3 + ["val"]):
        write(folder / f"tiles/{split}/{seed}.laz", moved(simulate(100, 8, seed), 1000 * seed, 0))
    town = simulate(160, 8, 11)
    town.fields["classification"][:] = 0
    places = np.ndindex(_COPIES, _COPIES)
    write(
        folder / "survey.laz", concatenate_clouds(moved(town, 160 * x, 160 * y) for x, y in places)
    )
    write_drives(folder / "drives")


def steps_a_second(data: Path, device: str, workers: int) -> str:
    with tempfile.TemporaryDirectory() as out, suppress(_MeasuredError):
        pointmill.train(
            data,
            out=out,
            classes=CLASSES if data.name == "tiles" else None,
            steps=10**5,
            device=device,
            settings={"dataloader.num_workers": workers},
            callbacks=[watch := Stopwatch()],
        )
    return f"{watch.rate:.1f}"


def classify(source: Path, device: str, threads: int) -> tuple[float, str, np.ndarray]:
    """The seconds of the whole command, its engine, and its classes."""
    out, words = (
        source.with_name("classified.laz"),
        ["-m", "pointmill", "predict", "aerial", source],
    )
    options = "--device", device, "--threads", threads, "--overwrite", "--json"
    done = measure(sys.executable, *words, "--out", out, *options)
    classes = pointmill.read(out).fields["classification"]
    return done.seconds, json.loads(done.stdout)["engine"], classes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    if device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Check the driver, and that PyTorch is a CUDA build.")
    logging.getLogger("pointmill").setLevel(logging.ERROR)
    print_machine()
    print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep="\n")
    with tempfile.TemporaryDirectory() as name:
        write_data(folder := Path(name))
        print_header("Steps a second", "CPU", device, f"{device}, 8 workers")
        for title, data in (("Segmentation", "tiles"), ("Detection", "drives")):
            ways = ("cpu", 0), (device, 0), (device, 8)
            print_row(title, *(steps_a_second(folder / data, *way) for way in ways))

        classify(folder / "tiles/val/3.laz", "cpu", 2)  # compiles the kernels
        print_header("Threads", "Points", "CPU", device, "Same class")
        for threads in sorted({2, allowed_cores()}):
            runs = [classify(folder / "survey.laz", own, threads) for own in ("cpu", device)]
            times = (f"{seconds:.1f} s ({engine})" for seconds, engine, _ in runs)
            same = runs[0][2] == runs[1][2]
            print_row(threads, f"{len(same):,}", *times, f"{same.mean():.3%}")


if __name__ == "__main__":
    main()
