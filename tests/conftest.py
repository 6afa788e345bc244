import os
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

import pointmill
from pointmill.cli import main
from pointmill.datasets.simulated import simulate
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.scenes import random_scene
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot
from pointmill.formats import write
from pointmill.training.run_folder import Run
from tests import models
from tests.clouds import CLASSES, moved
from tests.drives import write_drives

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NO_GCE_CHECK="true")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests share the cores, and a spinning thread holds one
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["POINTMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _share_out_the_training(_private_cache, request, worker_id):
    """Two workers each start on a model that many tests need, so neither waits for it later."""
    if name := {"gw0": "run", "gw1": "detector"}.get(worker_id):
        request.getfixturevalue(name)


@pytest.fixture(scope="session")
def shared():
    """Real data and independent scoring tools, which are not part of the repository."""
    folder = Path(os.environ.get("POINTMILL_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"no reference data in {folder}; set POINTMILL_SHARED")
    return folder


@pytest.fixture(scope="session")
def cases(shared):
    """One real village, saved in many ways."""
    return shared / "data/cases"


@pytest.fixture(scope="session")
def aerial():
    return pointmill.Predictor("aerial", engine="onnxruntime")


@pytest.fixture(scope="session")
def zoo(shared):
    return shared / "data/models"


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """So that no engine has been timed yet."""
    monkeypatch.setenv("POINTMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def adder(tmp_path_factory):
    return models.write_adder(tmp_path_factory.mktemp("adder") / "model.onnx")


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A PaddleX image classifier, in both Paddle and ONNX form."""
    return models.write_colour_paddle(models.write_colour_onnx(tmp_path_factory.mktemp("colours")))


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Gives a folder that `fill` has filled, in this process or in another of the same session."""
    home = tmp_path_factory.getbasetemp()
    home = home if worker_id == "master" else home.parent

    def folder(name, fill):
        with FileLock(home / f"{name}.lock"):
            if not (home / f"{name}.done").exists():
                fill(home / name)
                (home / f"{name}.done").touch()
        return home / name

    return folder


@pytest.fixture(scope="session")
def survey(made_once):
    """A simulated dataset with train, val and test folders. Two tiles have a very wide roof."""
    return made_once("survey", write_survey)


def write_survey(root):
    clouds = {f"train/{seed}.laz": simulate(100, 8, seed) for seed in range(3)}
    for seed, (width, height) in enumerate([(100, 6), (130, 11)]):
        rng = np.random.default_rng(seed)
        hall = Solid(Plot(85, 85, width, width), height, reflectance=0.3 + 0.2 * seed)
        clouds[f"train/hall{seed}.laz"] = scan(random_scene(170, rng, fixed=[hall]), 4, rng)
    clouds |= {"val/a.laz": simulate(70, 8, 10), "test/town.laz": simulate(110, 8, 11)}
    for number, (name, cloud) in enumerate(clouds.items()):
        write(root / name, moved(cloud, 1000 * number, 0))


@pytest.fixture(scope="session")
def run(survey, made_once):
    def train(out):
        pointmill.train(survey, out=out, classes=CLASSES, steps=200, device="cpu")

    return Run(made_once("run", train))


@pytest.fixture(scope="session")
def model(run):
    return run.model_dir


@pytest.fixture(scope="session")
def predictor(model):
    return pointmill.Predictor(model, device="cpu", engine="onnxruntime")


@pytest.fixture(scope="session")
def town_file(survey):
    return survey / "test/town.laz"


@pytest.fixture(scope="session")
def town(town_file):
    return pointmill.read(town_file)


@pytest.fixture(scope="session")
def town_labels(predictor, town):
    return next(predictor(town)).labels


@pytest.fixture(scope="session")
def small_survey(tmp_path_factory):
    """Enough to run the machinery on, and too little to learn from."""
    root = tmp_path_factory.mktemp("small")
    for seed, name in enumerate(["train/a.laz", "train/b.laz", "val/c.laz"]):
        write(root / name, moved(simulate(60, 2, seed), 1000 * seed, 0))
    return root


@pytest.fixture(scope="session")
def drives(made_once):
    return made_once("drives", write_drives)


@pytest.fixture(scope="session")
def detector(drives, made_once):
    def train(out):
        pointmill.train(drives, out=out, steps=120, device="cpu", settings={"training.crop": 20})

    return Run(made_once("detector", train))


@pytest.fixture
def without_export(monkeypatch):
    """The bundle and the report take longer than a short run, and other tests cover them."""
    monkeypatch.setattr("pointmill.training.worker.write_report", lambda *_: None)
    monkeypatch.setattr("pointmill.training.export.write_bundle", lambda *_: None)


@pytest.fixture
def cli(monkeypatch, capsys, caplog):
    """Runs the command line in this process. Gives the status, stdout, and all messages."""

    def run(*arguments):
        caplog.clear()
        monkeypatch.setattr(sys, "argv", ["pointmill", *map(str, arguments)])
        monkeypatch.setattr("pointmill.cli._treat_termination_as_interrupt", lambda: None)
        monkeypatch.setattr("pointmill.cli.memory.return_freed_arrays", lambda: None)
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        return ending.value.code, printed.out, "\n".join([*caplog.messages, printed.err]).strip()

    return run


@pytest.fixture(scope="session")
def mosaic(town_file):
    """Writes copies of the test tile side by side, and returns the path."""

    def write(path, copies):
        las = laspy.read(town_file)
        las.change_scaling([0.001] * 3)
        x, y = las.X.copy(), las.Y.copy()
        path.parent.mkdir(parents=True, exist_ok=True)
        with laspy.open(path, "w", header=las.header) as writer:
            for copy in range(copies):
                las.X, las.Y = x + copy % 8 * 110_000, y + copy // 8 * 110_000
                writer.write_points(las.points)
        return path

    return write
