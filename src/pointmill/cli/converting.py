"""The command that copies points and classifies nothing."""

from typing import Annotated

from typer import Argument, Exit, Option

import pointmill
from pointmill.cli import options


def convert(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Files, folders, globs or addresses.")
    ],
    out: Annotated[
        str,
        Option(metavar="PATH", help="A folder, a file for one input, or a .vpc of the results."),
    ],
    area: options.Area = None,
    grid: options.Grid = None,
    to_crs: options.ToCrs = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="laz, las, copc, ply, pcd, csv, ...")
    ] = None,
    las_version: options.LasVersion = None,
    map_codes: options.MapCodes = None,
    units: options.Units = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    overwrite: options.OverwriteFiles = False,
    as_json: options.Json = False,
) -> None:
    """Cut, retile or reproject points, or change their format."""
    given = {name: value for name, value in locals().items() if name != "as_json"}
    from pointmill.progress import printable

    report = pointmill.convert(**given)
    if as_json:
        options.print_json(report.to_dict())
    elif summary := report.summary():
        print(printable(summary))
    raise Exit(2 if report.failed else 0)
