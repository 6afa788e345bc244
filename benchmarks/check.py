"""How many real errors the doubtful places touch, and the verdicts on whole surveys."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import laspy
import numpy as np
import pyogrio.raw

import pointmill
from benchmarks.accuracy import copy_tiles
from benchmarks.measure import POINTMILL, SHARED, measure, print_header, print_row, run_parts
from benchmarks.tools.score_patches import KINDS, tile_counts
from pointmill.formats.fixes import Fixes
from pointmill.progress import collecting_warnings


def accept_all(classified: Path, issues: Path, out: Path) -> None:
    """Copy a tile, with every proposal applied."""

    about, _, shapes, columns = pyogrio.raw.read(issues, where="class IS NOT NULL")
    fixes, las = out.with_suffix(".gpkg"), laspy.read(classified)
    layer = {"layer": "fixes", "geometry_type": "MultiPolygon", "crs": about["crs"] or "EPSG:3857"}
    pyogrio.raw.write(fixes, shapes, columns, about["fields"], **layer)
    las.classification = Fixes.read(fixes).apply(las.xyz, np.asarray(las.classification))[0]
    las.write(out)


def doubts(out: Path, splits: Sequence[str], **_: object) -> None:
    rows = []
    for split in splits:
        reference, home = SHARED / "data/surveys" / split, out / split
        cleared = copy_tiles(reference, home / "cleared", None, clear=True)
        measure(POINTMILL, "predict", "aerial", cleared, "--out", classified := home / "classified")
        (accepted := home / "accepted").mkdir()
        found, left = Counter[str](), Counter[str]()
        for path in sorted(reference.glob("*.laz")):
            tile, issues = classified / path.name, home / "issues" / f"{path.stem}.gpkg"
            with collecting_warnings(silent=True):
                report = pointmill.qa(tile, issues.with_suffix(".html"), issues=issues)
            accept_all(tile, issues, accepted / path.name)
            found.update(
                tile_counts(path, classified, issues.parent), places=report.figures["doubts"]
            )
            left.update(tile_counts(path, accepted))
        patches, after = (sum(own[kind] for kind in KINDS) for own in (found, left))
        shares = found["touched"] / patches, found["flagged"] / found["area"]
        rows.append((split, patches, found["places"], *(f"{own:.1%}" for own in shares), after))
    print_header(
        "Tiles", "Wrong patches", "Places", "Touched", "Area", "Patches if all are accepted"
    )
    for row in rows:
        print_row(*row)


def verdicts(out: Path, surveys: Sequence[Path], **_: object) -> None:
    for survey in surveys:
        page, tiles = out / f"{survey.name}.html", sorted(survey.rglob("*.laz"))
        report = pointmill.qa(tiles, page, spec="usgs-ql2", issues=page.with_suffix(".gpkg"))
        print_header(
            f"{survey.name.title()}, in {report.seconds:.0f} s", "Status", "Value", "Limit"
        )
        for check in report.figures["checks"]:
            print_row(*(check[key] for key in ("name", "status", "value", "limit")))
        print(report.sentence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", nargs="+", default=["val", "test"])
    parser.add_argument("--surveys", nargs="+", type=Path, default=[], help="folders of LAZ files")
    run_parts(parser, [doubts, verdicts], "runs/check")


if __name__ == "__main__":
    main()
