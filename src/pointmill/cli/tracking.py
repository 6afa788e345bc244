"""The command that follows objects through a drive."""

from typing import Annotated

from typer import Argument, Option

import pointmill
from pointmill.cli import options


def track(
    model: Annotated[str, Argument(help="A detector: a bundle or a run folder.")],
    input: Annotated[str, Argument(help="A ROS bag, a folder of scans, or nuScenes' root.")],
    out: Annotated[
        str, Option(metavar="FILE", help="A .jsonl, a .csv, KITTI's .txt, or a .mcap with scans.")
    ],
    topic: options.Topic = None,
    scene: options.Scene = None,
    poses: Annotated[
        str | None,
        Option(metavar="FILE", help="The sensor's poses, in KITTI's or TUM's form; or none."),
    ] = None,
    rate: Annotated[
        float | None,
        Option(metavar="HZ", help="Scans a second in a folder. By default, their times, or 10."),
    ] = None,
    score_threshold: Annotated[
        float | None,
        Option(metavar="SCORE", help="The least score of a box to track, from 0 to 1."),
    ] = None,
    max_age: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long an unseen object keeps its number; 2 by default."),
    ] = None,
    coast: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long it is still written; 0.32 by default."),
    ] = None,
    min_hits: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Write an object only once it was seen in so many scans."),
    ] = None,
    calib: Annotated[
        str | None, Option(metavar="PATH", help="For KITTI's .txt: the drive's calibration.")
    ] = None,
    units: options.Units = None,
    up: options.Up = None,
    columns: options.Columns = None,
    trust: options.Trust = False,
    engine: options.Engine = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    overwrite: options.OverwriteFiles = False,
    as_json: options.Json = False,
) -> None:
    """Follow objects through a bag or a folder of scans."""
    given = {name: value for name, value in locals().items() if name != "as_json"}
    from pointmill.progress import printable

    report = pointmill.track(**given)
    if as_json:
        options.print_json(report.to_dict())
    else:
        print(printable(report.summary()))
