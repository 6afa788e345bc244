"""The commands that make products from classified files."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import pointmill
from pointmill.cli import memory, options

if TYPE_CHECKING:
    from pointmill.products.report import ProductReport

Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Classified files, folders or globs.")
]
Layer = Annotated[str, Option(metavar="FILE", help="A .gpkg or a .geojson file.")]


def raster(
    inputs: Inputs,
    out: Annotated[str, Option(metavar="DIR", help="The folder for the GeoTIFFs and mosaics.")],
    product: Annotated[
        list[str] | None,
        Option(metavar="NAME,...", help="dtm (the default), dsm, chm, hillshade or density."),
    ] = None,
    resolution: Annotated[
        str, Option(metavar="METRES", help="The side of a cell. It may have a unit, as in 3ft.")
    ] = "1",
    units: options.Units = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    overwrite: options.OverwriteFiles = False,
    as_json: options.Json = False,
) -> None:
    """Make terrain, surface and canopy models, hillshade and density."""
    shared = _shared(units, crs, columns, threads, scheduler, overwrite)
    _finish(
        pointmill.raster(inputs, out, product=product or "dtm", resolution=resolution, **shared),
        as_json,
    )


def footprints(
    inputs: Inputs,
    out: Layer,
    min_area: Annotated[
        float, Option(metavar="M2", help="The smallest building, in square metres.")
    ] = 5.0,
    units: options.Units = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    overwrite: options.OverwriteFiles = False,
    as_json: options.Json = False,
) -> None:
    """Outline each building, with its height."""
    shared = _shared(units, crs, columns, threads, scheduler, overwrite)
    _finish(pointmill.footprints(inputs, out, min_area=min_area, **shared), as_json)


def trees(
    inputs: Inputs,
    out: Layer,
    min_height: Annotated[float, Option(metavar="METRES", help="The lowest tree.")] = 3.0,
    units: options.Units = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    overwrite: options.OverwriteFiles = False,
    as_json: options.Json = False,
) -> None:
    """Find the top, the height and the crown of each tree."""
    shared = _shared(units, crs, columns, threads, scheduler, overwrite)
    _finish(pointmill.trees(inputs, out, min_height=min_height, **shared), as_json)


def qa(
    inputs: Inputs,
    report: Annotated[str, Option(metavar="FILE", help="The HTML page to write.")],
    checkpoints: Annotated[
        str | None, Option(metavar="FILE", help="A table of surveyed ground heights.")
    ] = None,
    checkpoint_columns: Annotated[
        str | None, Option(metavar="NAME,...", help="The columns of that table, as in id,y,x,z.")
    ] = None,
    issues: Annotated[
        str | None, Option(metavar="FILE", help="A .gpkg or .geojson for the doubtful places.")
    ] = None,
    units: options.Units = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    overwrite: options.OverwriteFiles = False,
    as_json: options.Json = False,
) -> None:
    """Check a delivery, with no reference labels."""
    shared = _shared(units, crs, columns, threads, scheduler, overwrite)
    _finish(
        pointmill.qa(
            inputs,
            report,
            checkpoints=checkpoints,
            checkpoint_columns=checkpoint_columns,
            issues=issues,
            **shared,
        ),
        as_json,
    )


def _shared(*values: Any) -> dict[str, Any]:
    """The options that every product takes, by name. The process is then set up for the work."""
    memory.return_freed_arrays()
    names = "units", "crs", "columns", "threads", "scheduler", "overwrite"
    return dict(zip(names, values, strict=True))


def _finish(report: "ProductReport", as_json: bool) -> None:
    from pointmill.progress import printable

    if as_json:
        options.print_json(report.to_dict())
    elif summary := report.summary():
        print(printable(summary))
    raise Exit(2 if report.failed else 0)
