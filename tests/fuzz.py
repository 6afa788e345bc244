"""Damage files of every format at random. Each must be read whole or refused with a message."""

import argparse
import faulthandler
import logging
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import pointmill
from benchmarks.measure import SHARED
from pointmill.datasets.file_stats import collect_stats
from pointmill.datasets.simulated import simulate
from pointmill.formats import open_cloud, write
from pointmill.formats.table import result_name
from tests.clouds import save_with_classes
from tests.formats.test_ply import ORDERS, mesh
from tests.formats.test_text import SPELLINGS

_COUNTED = (".las", ".laz", ".ply", ".pcd", ".e57", ".npy")  # a cut must never shorten these
_NUMBERS = [b"0", b"-1", b"255", b"65536", b"4294967295", b"1e308", b"nan", b"9" * 30, b""]
_SECONDS_TO_HANG = 30


def seeds(folder):
    for suffix in (".las", ".laz", ".ply", ".pcd", ".csv", ".npy"):
        write(folder / f"made{suffix}", simulate(5))
    rows = np.random.default_rng(0).random((50, 4), np.float32)
    rows.tofile(folder / "sweep.bin")
    np.save(folder / "plain.npy", rows)
    for form in ORDERS:
        (folder / f"{form}.ply").write_bytes(mesh(form, views=True))
    for number, content in enumerate(SPELLINGS.values()):
        (folder / f"{number}.txt").write_text(content)
    real = [p for p in SHARED.glob("data/formats/[a-z]*/*") if p.stat().st_size < 100_000]
    return sorted(folder.iterdir()) + sorted(real)


def damage(content, rng):
    """The damaged bytes, and whether they were only cut. Headers take most of the blows."""
    content, kind = bytearray(content), rng.integers(5)
    reach = min(len(content), int(rng.choice([120, 400, 2000, len(content)])))
    at = rng.integers(reach)
    if kind == 0:
        return content[: rng.integers(len(content))], True
    if kind == 1:
        for at in rng.integers(reach, size=rng.integers(1, 5)):
            content[at] = rng.choice([0, 255, rng.integers(256), *b'",;\n #'])
    elif kind == 2:
        del content[at : at + rng.integers(1, 40)]
    elif kind == 3:
        content[at:at] = content[rng.integers(reach) :][: rng.integers(1, 40)]
    elif numbers := [m.span() for m in re.finditer(rb"\d+", content[:reach])]:
        content[slice(*numbers[rng.integers(len(numbers))])] = _NUMBERS[rng.integers(len(_NUMBERS))]
    return content, False


def use(path, rng):
    cloud = pointmill.read(path)
    source = open_cloud(path)
    source.assumptions()
    assert collect_stats(source, 1, lambda _: None).points == source.count == len(cloud)
    name = rng.choice([result_name(path), result_name(path), "b.laz", "b.ply", "b.csv", "b.npy"])
    save_with_classes(path, path.parent / "out" / name, confidence=rng.random() < 0.5)
    return len(cloud)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("pointmill").setLevel(logging.CRITICAL)
    logging.getLogger("laspy").setLevel(logging.CRITICAL)
    warnings.simplefilter("error", RuntimeWarning)

    folder, rng = Path(tempfile.mkdtemp(prefix="pointmill-fuzz-")), np.random.default_rng(args.seed)
    counts = {path: len(pointmill.read(path)) for path in seeds(folder)}
    print(f"Files at fault stay in {folder}", flush=True)
    outcomes, faults, deadline = Counter(), set(), time.monotonic() + args.seconds
    while time.monotonic() < deadline:
        seed = list(counts)[rng.integers(len(counts))]
        content, cut = damage(seed.read_bytes(), rng)
        (path := folder / f"damaged{seed.suffix}").write_bytes(content)
        faulthandler.dump_traceback_later(_SECONDS_TO_HANG, exit=True)
        try:
            points = use(path, rng)
            assert not (cut and seed.suffix in _COUNTED) or points == counts[seed], "a short read"
            outcomes["read"] += 1
        except pointmill.PointmillError:
            outcomes["refused"] += 1
        except BaseException as error:  # a panic in Rust is no Exception
            outcomes["faults"] += 1
            if (place := str(traceback.extract_tb(error.__traceback__)[-1])) not in faults:
                faults.add(place)
                print(path.rename(path.with_stem(f"fault{len(faults)}")), "from", seed.name)
                traceback.print_exc(limit=-3, chain=False, file=sys.stdout)
            if isinstance(error, KeyboardInterrupt):
                raise
    print(dict(outcomes))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
