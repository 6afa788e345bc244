"""The `inspect` and `view` commands."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import pointmill
from pointmill.cli import options
from pointmill.cli.options import print_json


def inspect(
    path: Annotated[
        Path, Argument(help="A cloud, a folder of clouds, a config, a run or a model.")
    ],
    label_field: options.LabelField = None,
    units: options.Units = None,
    up: options.Up = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Describe a cloud, dataset, config, run or model."""
    from pointmill.api.inspect import describe
    from pointmill.cli.tables import print_description
    from pointmill.formats.source import ReadOptions

    hints = ReadOptions.of(units, columns, label_field, labelled=True, up=up, crs=crs)
    description = describe(path, hints, trust)
    if as_json:
        print_json(description)
    else:
        print_description(description)
    raise Exit(2 if description.get("failed") else 0)


def view(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Files, folders, globs, a delivery or a bag.")
    ],
    fixes: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="The corrections to show. Yours go into it, if it is a .gpkg or a .geojson.",
        ),
    ] = None,
    issues: Annotated[
        Path | None, Option(metavar="FILE", help="The doubtful places that qa --issues wrote.")
    ] = None,
    reference: Annotated[
        Path | None, Option(metavar="PATH", help="The same points with other classes, to compare.")
    ] = None,
    boxes: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Boxes to show, besides the true ones. May be repeated."),
    ] = None,
    tracks: Annotated[
        Path | None,
        Option(metavar="FILE", help="Play the input as a drive, with the .jsonl that track wrote."),
    ] = None,
    topic: options.Topic = None,
    scene: options.Scene = None,
    poses: Annotated[
        Path | None, Option(metavar="FILE", help="Play a folder with these poses, or with none.")
    ] = None,
    rate: Annotated[
        float | None, Option(metavar="HZ", help="Play a folder at so many scans a second.")
    ] = None,
    calib: options.Calib = None,
    colour: Annotated[
        str | None,
        Option(
            "--colour",
            "--color",
            metavar="NAME",
            help="Start with class, height, intensity, rgb, confidence, difference or another.",
        ),
    ] = None,
    classes: options.Classes = None,
    points: Annotated[
        int, Option(min=1000, metavar="N", help="The most points to draw at a time.")
    ] = 1_000_000,
    port: Annotated[
        int, Option(min=0, max=64000, metavar="N", help="Serve here, or on the next free port.")
    ] = 8080,
    browser: Annotated[bool, Option(help="From a terminal, open the page in a browser.")] = True,
    label_field: options.LabelField = None,
    units: options.Units = None,
    up: options.Up = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
) -> None:
    """Show clouds, their classes and their boxes in the browser, correct them, or play a drive."""
    from pointmill.config.classes import parse_classes
    from pointmill.progress import printable

    viewer = pointmill.view(
        inputs,
        fixes=fixes,
        issues=issues,
        reference=reference,
        boxes=boxes or (),
        tracks=tracks,
        topic=topic,
        scene=scene,
        poses=poses,
        rate=rate,
        calib=calib,
        colour=colour,
        classes=parse_classes(classes or ()),
        points=points,
        port=port,
        browser=False,
        wait=False,
        label_field=label_field,
        units=units,
        up=up,
        crs=crs,
        columns=columns,
    )
    with viewer:
        print(f"Showing {printable(viewer.name)} at {viewer.address} until Ctrl-C.", flush=True)
        if browser and sys.stdout.isatty():
            viewer.open_in_browser()
        viewer.wait()
