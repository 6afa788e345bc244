"""The simulated data and the trained runs that many tests share.

They are made once for each state of the source, and kept in `build/prepared`. So `make test-slow`
and `make test-windows`, which has no PyTorch, find them ready. Running this module makes all.
"""

import hashlib
import shutil
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

import pointmill
from pointmill.datasets.simulated import simulate
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.scenes import random_scene
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot
from pointmill.formats import write
from tests.clouds import CLASSES, moved
from tests.drives import write_drives

_ROOT = Path(__file__).parents[1]


def write_survey(root):
    clouds = {f"train/{seed}.laz": simulate(100, 8, seed) for seed in range(3)}
    for seed, (width, height) in enumerate([(100, 6), (130, 11)]):
        rng = np.random.default_rng(seed)
        hall = Solid(Plot(85, 85, width, width), height, reflectance=0.3 + 0.2 * seed)
        clouds[f"train/hall{seed}.laz"] = scan(random_scene(170, rng, fixed=[hall]), 4, rng)
    clouds |= {"val/a.laz": simulate(70, 8, 10), "test/town.laz": simulate(110, 8, 11)}
    for number, (name, cloud) in enumerate(clouds.items()):
        write(root / name, moved(cloud, 1000 * number, 0))


def train_run(out):
    pointmill.train(prepared("survey"), out=out, classes=CLASSES, steps=200, device="cpu")


def train_detector(out):
    settings = {"training.crop": 20}
    pointmill.train(prepared("drives"), out=out, steps=120, device="cpu", settings=settings)


def write_traffic(root):
    pointmill.simulate(root, scenes=2, seconds=1)


def train_fusion(out):
    """Hardly trained, on tiny images, but with every part: sweeps, velocities and cameras."""
    network = {"name": "BEVFusion", "widths": [8, 8, 8], "neck": [8, 8, 8], "refinements": 1}
    network |= {"cameras": {"image_size": [64, 40]}}
    config = {"data": {"path": str(prepared("traffic"))}, "network": network}
    pointmill.train(config | {"dataloader": {"batchsize": 2}}, out=out, steps=4, device="cpu")


_MAKERS = {
    "survey": write_survey,
    "drives": write_drives,
    "run": train_run,
    "detector": train_detector,
    "traffic": write_traffic,
    "fusion": train_fusion,
}


def prepared(name):
    """The folder of that name, which is made unless this or another process has made it."""
    folder = _home() / name
    if not folder.with_suffix(".done").exists():
        with FileLock(folder.with_suffix(".lock")):
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)  # of a run that was killed
                _MAKERS[name](folder)
                folder.with_suffix(".done").touch()
    return folder


@cache
def _home():
    """A folder named for everything that the data and the runs depend on."""
    package, digest = Path(pointmill.__file__).parent, hashlib.sha256()
    own = ["constraints.txt", "tests/prepared.py", "tests/clouds.py", "tests/drives.py"]
    files = (p for p in package.rglob("*.*") if p.is_file() and "__pycache__" not in p.parts)
    for path in sorted(files, key=Path.as_posix) + [_ROOT / name for name in own]:
        digest.update(path.read_bytes())
    home = _ROOT / "build/prepared" / digest.hexdigest()[:16]
    home.mkdir(parents=True, exist_ok=True)
    for old in sorted(home.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-3]:
        if old != home:
            shutil.rmtree(old, ignore_errors=True)
    return home


if __name__ == "__main__":
    for name in _MAKERS:
        prepared(name)
