"""The `inspect` and `view` commands."""

import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pointmill import extras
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
    from pointmill.formats.source import Hints

    hints = Hints.of(units, columns, label_field, labelled=True, up=up, crs=crs)
    description = describe(path, hints, trust)
    if as_json:
        print_json(description)
    else:
        print_description(description)
    raise Exit(2 if description.get("failed") else 0)


def view(
    file: Annotated[Path, Argument(help="A cloud, in any format that predict reads.")],
    reference: Annotated[
        Path | None, Option(metavar="FILE", help="The same points with other classes, to compare.")
    ] = None,
    boxes: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Boxes to show, besides the true ones. May be repeated."),
    ] = None,
    calib: options.Calib = None,
    colour: Annotated[
        str | None,
        Option(
            "--colour",
            "--color",
            metavar="NAME",
            help="Start with class, height, intensity, rgb, confidence or difference.",
        ),
    ] = None,
    classes: options.Classes = None,
    points: Annotated[
        int, Option(min=1000, metavar="N", help="Thin a larger cloud to so many points.")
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
    """Show a cloud, its classes and its boxes in the browser."""
    extras.require("view", "The viewer")
    from pointmill.config.classes import Classes, parse_classes
    from pointmill.formats.source import Hints
    from pointmill.progress import printable
    from pointmill.viewer.opening import open_window

    window = open_window(
        file,
        Hints.of(units, columns, label_field, labelled=True, up=up, crs=crs),
        points=points,
        port=port,
        reference=reference,
        boxes=boxes or (),
        calib=calib,
        classes=Classes.of(parse_classes(classes)) if classes else None,
        colour=colour,
    )
    with closing(window), suppress(KeyboardInterrupt):
        print(f"Showing {printable(file.name)} at {window.address} until Ctrl-C.", flush=True)
        if browser and sys.stdout.isatty():
            window.open_in_browser()
        window.wait()
