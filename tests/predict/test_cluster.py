import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import dask
import numpy as np
import psutil
import pytest
from distributed import WorkerPlugin

from pointmill import PointmillError, Predictor
from pointmill.predict.cluster import _connect
from tests.clouds import write_quarters
from tests.processes import started, wait_for

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def test_a_local_cluster_gives_the_same_files_and_stays_on_loopback(
    predictor, model, town, tmp_path
):
    write_quarters(town, tmp_path / "in", *np.median(town.xyz, axis=0)[:2])
    predictor.predict_files(tmp_path / "in", tmp_path / "here")
    (tmp_path / "in/bad.laz").write_text("no")
    command = ["-m", "pointmill", "predict", model, "in", "--out", "there", "--json"]
    addresses = set()
    with started(*command, "--scheduler", "local", "--device", "cpu", cwd=tmp_path) as process:

        def ended():
            with suppress(psutil.Error):
                addresses.update(c.laddr.ip for p in family(process) for c in p.net_connections())
            return process.poll() is not None

        wait_for(ended)
        printed, messages = process.communicate()
    assert process.returncode == 2, messages
    assert [file["status"] for file in json.loads(printed)["files"]] == ["done"] * 4 + ["failed"]
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
    assert addresses == {"127.0.0.1"}


def test_a_worker_killed_in_the_middle_of_a_file(predictor, mosaic, tmp_path):
    source, out, address = mosaic(tmp_path / "in/a.laz", 10), tmp_path / "out", tmp_path / "s.json"
    predictor.predict_files(source, tmp_path / "here")
    with ThreadPoolExecutor(1) as pool, ExitStack() as processes:

        def start(program, *arguments):
            command = ["-m", f"distributed.cli.{program}", "--scheduler-file", address, *arguments]
            return processes.enter_context(started(*command, *LOOPBACK, cwd="/", **QUIET))

        start("dask_scheduler", "--port", 0)
        wait_for(lambda: address.exists() and address.read_text().strip().endswith("}"))
        doomed = start("dask_worker", "--nthreads", 1, "--no-nanny")
        scheduler = json.loads(address.read_text())["address"]
        batch = pool.submit(predictor.predict_files, source, out, scheduler=scheduler)
        wait_for(lambda: list(out.glob(".a.laz.*")))
        doomed.kill()
        doomed.wait()
        assert not (out / "a.laz").exists()
        start("dask_worker", "--nthreads", 1, "--no-nanny")
        assert not batch.result(timeout=120).failed
    assert contents(out) == contents(tmp_path / "here")


def test_a_file_that_kills_every_worker_fails_alone(predictor, town, tmp_path):
    write_quarters(town, tmp_path / "in", *np.median(town.xyz, axis=0)[:2])

    def die_on_reading():
        from pointmill.formats.las.file import LasFile

        records = LasFile._records
        LasFile._records = lambda f, *a: os._exit(1) if f.name.endswith("0.laz") else records(f, *a)

    class Poison(WorkerPlugin):
        def setup(self, worker):
            die_on_reading()

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        _connect("local", 1) as client,
    ):
        client.register_plugin(Poison())
        address = client.scheduler.address
        report = predictor.predict_files(tmp_path / "in", tmp_path / "out", scheduler=address)
    assert [file.input.name for file in report.failed] == ["0.laz"]
    assert sorted(contents(tmp_path / "out")) == ["1.laz", "2.laz", "3.laz"]


def test_workers_are_given_one_engine_that_all_of_them_have(model, town_file, own_cache, tmp_path):
    def hide_openvino():
        sys.modules["openvino"] = None

    predictor = Predictor(model, device="cpu")
    with _connect("local", 2) as client:
        client.run(hide_openvino, workers=list(client.nthreads())[:1])
        predictor.model.session = Predictor(model, device="cpu", engine="openvino").model.session
        report = predictor.predict_files(town_file, tmp_path, scheduler=client.scheduler.address)
    assert (report.engine, report.failed) == ("onnxruntime", [])
    assert "some workers have no other" in report.reason


def test_an_address_with_no_scheduler_is_explained(predictor, town_file, tmp_path, monkeypatch):
    monkeypatch.setattr("pointmill.predict.cluster._CONNECT_SECONDS", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(PointmillError, match="no Dask scheduler answers"):
            predictor.predict_files(town_file, tmp_path, scheduler=address)
