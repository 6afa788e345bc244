"""Download the reference files that are plain copies of public ones, and check all hashes."""

import argparse
import csv
import hashlib
import shutil
import sys
from collections import Counter
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

from benchmarks.measure import SHARED
from pointmill.errors import PointmillError
from pointmill.progress import log, meter
from pointmill.storage import atomic_file

MANIFEST = Path(__file__).with_name("reference_data.tsv")


def read_manifest(path: Path = MANIFEST) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE))


def fetch(row: dict[str, str], folder: Path, server: str) -> str:
    """Bring one file up to date, and say what became of it. A file that differs is left alone."""
    path = folder / row["file"]
    if path.exists():
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() == row["sha256"]:
                return "present"
        raise PointmillError(f"{path}: it is not the reference file. Delete it, and run again.")
    if row["derived"]:
        return "derived, so not downloaded"
    url = f"{server}/{row['repository']}/raw/{row['commit']}/{quote(row['path'])}"
    try:
        with urlopen(url, timeout=60) as reply, atomic_file(path) as stream:
            shutil.copyfileobj(reply, stream)
            stream.seek(0)
            if hashlib.file_digest(stream, "sha256").hexdigest() != row["sha256"]:
                raise PointmillError(f"{url}: its hash is not that of {row['file']}.")
    except (OSError, HTTPException) as error:
        raise PointmillError(f"{url}: {error}") from error
    return "downloaded"


def download(rows: Iterable[dict[str, str]], folder: Path, server: str) -> Counter[str]:
    """The number of files with each outcome. One that fails does not stop the others."""
    rows, outcomes = list(rows), Counter[str]()
    with meter("Downloading", len(rows), "files") as bar:
        for row in rows:
            try:
                outcomes[fetch(row, folder, server)] += 1
            except PointmillError as error:
                log.error("%s", error)
                outcomes["failed"] += 1
            bar.advance(1)
    return outcomes


def main() -> None:
    rows = read_manifest()
    sets = sorted({row["file"].partition("/")[0] for row in rows})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=sets, default=sets)
    parser.add_argument("--out", type=Path, default=SHARED / "data")
    parser.add_argument("--server", default="https://github.com", help="or a mirror of it")
    args = parser.parse_args()
    wanted = (row for row in rows if row["file"].partition("/")[0] in args.sets)
    outcomes = download(wanted, args.out, args.server)
    print("; ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    sys.exit(1 if outcomes["failed"] else 0)


if __name__ == "__main__":
    main()
