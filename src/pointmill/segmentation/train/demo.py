"""The segmentation demo: the whole job on a simulated survey, with nothing to download."""

from pathlib import Path

import numpy as np

import pointmill
from pointmill.cloud import PointCloud
from pointmill.crs import Crs
from pointmill.datasets.simulated import simulate
from pointmill.formats import read, write
from pointmill.progress import log
from pointmill.storage import atomic_file
from pointmill.training.task import DATA, Demo
from pointmill.visualization.top_view import top_view

_CLASSES = {"ground": 2, "vegetation": 5, "building": 6, "other": 1}
_TILES = (("train", 120), ("train", 120), ("train", 120), ("val", 90), ("test", 160))  # metres
_CRS = Crs(wkt='LOCAL_CS["Simulated",LOCAL_DATUM["None",0],UNIT["metre",1]]')
_STEPS = 120
_SETTINGS = {"training.consistency": 0}  # a run this short has no time for the finer points


def output_names() -> list[str]:
    """The files that the demo writes, beside those of a run."""
    tiles = [f"{DATA}/{split}/tile_{number}.laz" for number, (split, _) in enumerate(_TILES)]
    return [*tiles, f"classified/{Path(tiles[-1]).name}", "classified.png"]


def run_demo(data: Path, folder: Path, device: str | None) -> Demo:
    log.info("Simulating a survey of %d tiles in %s", len(_TILES), data)
    for number, (split, size) in enumerate(_TILES):
        cloud = simulate(size, seed=number)
        placed = PointCloud(np.add(cloud.xyz, [1000 * number, 0, 0]).round(3), cloud.fields, _CRS)
        write(data / split / f"tile_{number}.laz", placed)

    run = pointmill.train(
        data,
        out=folder,
        classes=_CLASSES,
        steps=_STEPS,
        settings=_SETTINGS,
        device=device,
        overwrite=True,
    )
    evaluation = pointmill.evaluate(run.model_dir, data / "test", save=f"{folder}/classified/")

    classified = folder / "classified" / next(iter(evaluation.files)).name
    cloud = read(classified)
    names = {code: name for name, code in _CLASSES.items()}
    with atomic_file(picture := folder / "classified.png") as stream:
        top_view(cloud.xyz, cloud.fields["classification"], names).save(stream, "PNG")
    return Demo(evaluation, classified, picture, run.report)
