"""What a report adds to a run, and how soon the viewer shows a large file."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks import detection
from benchmarks.measure import (
    AERIAL,
    CLASSES,
    POINTMILL,
    SHARED,
    measure,
    print_header,
    print_row,
    run_parts,
)
from benchmarks.speed import VILLAGE, make_mosaic
from tests.browser import open_page, pixels_of

_TIMED_REPORT = """
import time
from pointmill.cli import main
from pointmill.pipelines import session

def timed(*arguments, write=session.write_report):
    started = time.perf_counter()
    write(*arguments)
    print(f"{time.perf_counter() - started:.1f} s")

session.write_report = timed
main()
"""
_MIDDLE = {"x": 500, "y": 350, "width": 200, "height": 100}


def report(out: Path) -> None:
    print_header("Run", "The report adds", "Size")
    for name, data in {
        "Aerial": [AERIAL, *CLASSES],
        "SemanticKITTI": [SHARED / "data/semantickitti"],
        "KITTI": [detection.KITTI],
    }.items():
        arguments = "train", *data, "--steps", 40, "--out", out / name
        seconds = measure(sys.executable, "-c", _TIMED_REPORT, *arguments).stdout.strip()
        print_row(name, seconds, f"{(out / name / 'report.html').stat().st_size / 1e6:.1f} MB")


def viewer(out: Path) -> None:
    """The browser is open beforehand, and draws in software on the same cores."""
    out.mkdir(exist_ok=True)
    print_header("Points", "Serving after", "On the screen after", "Peak memory")
    for points in (10e6, 100e6):
        make_mosaic(mosaic := out / "mosaic.laz", VILLAGE, points, round_trip=False)
        command = [POINTMILL, "view", mosaic, "--port", "0"]
        with open_page() as page, psutil.Popen(command, stdout=subprocess.PIPE, text=True) as own:
            try:
                started = time.perf_counter()
                address = re.search(r"http\S+", own.stdout.readline())[0]
                serving = time.perf_counter() - started
                page.goto(address)
                page.get_by_text("Thinned to").wait_for()
                while pixels_of(page.screenshot(clip=_MIDDLE, timeout=0)).mean() > 230:
                    pass
                shown = time.perf_counter() - started
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{own.pid}/status").read_text())[1]
            finally:
                own.terminate()
        megabytes = f"{int(peak) * 1024 / 1e6:.0f} MB"
        print_row(f"{points / 1e6:.0f} M", f"{serving:.1f} s", f"{shown:.1f} s", megabytes)


if __name__ == "__main__":
    run_parts(argparse.ArgumentParser(description=__doc__), [report, viewer], "runs/viewing")
