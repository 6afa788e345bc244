"""The commands that make runs, and the one that compares them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pointmill
from pointmill.cli import options
from pointmill.cli.options import print_json


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The run folder.")] = Path("runs/demo"),
    task: Annotated[
        str, Option(metavar="NAME", help="segmentation or detection.")
    ] = "segmentation",
    device: options.Device = "auto",
    overwrite: options.OverwriteFiles = False,
) -> None:
    """Simulate some data, train on it, then score and draw a result."""
    from pointmill.api.demo import run_demo
    from pointmill.cli.tables import print_evaluation
    from pointmill.progress import printable

    result = run_demo(task, out, device, overwrite=overwrite)
    print_evaluation(result.evaluation)
    print("\nThe data is simulated.")
    for name in ("result", "picture", "report"):
        print(printable(f"{name.title()}: {getattr(result, name)}"))


def simulate(
    out: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    scenes: Annotated[int, Option(metavar="N", help="How many drives.")] = 30,
    seconds: Annotated[float, Option(metavar="S", help="How long each one lasts.")] = 3,
    seed: Annotated[int, Option(metavar="N", help="Another gives other drives.")] = 0,
    cameras: Annotated[bool, Option(help="Add the images of six cameras.")] = True,
) -> None:
    """Write simulated drives through traffic, in nuScenes' layout."""
    from pointmill.progress import printable

    root = pointmill.simulate(out, scenes=scenes, seconds=seconds, seed=seed, cameras=cameras)
    print(printable(f"Wrote {scenes} simulated drives in {root}."))


def train(
    data: Annotated[
        str, Argument(help="Labelled files, the root of a public benchmark, or a config.")
    ],
    out: Annotated[
        Path, Option(metavar="RUN", help="The run folder; the model goes in RUN/model.")
    ],
    settings: options.Settings = None,
    classes: options.Classes = None,
    time: Annotated[
        str | None,
        Option(
            metavar="SPAN", help="How long to train, reading included: 90s, 5m (default) or 2h."
        ),
    ] = None,
    steps: options.Steps = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="Train for so many passes over the data; likewise.")
    ] = None,
    init: Annotated[
        str | None,
        Option(metavar="MODEL", help="Fine-tune aerial, or a bundle, run or checkpoint."),
    ] = None,
    fixes: Annotated[
        str | None,
        Option(metavar="FILE", help="Learn these corrections. The tiles then need no labels."),
    ] = None,
    processes: options.Processes = 1,
    resume: options.Resume = False,
    seed: Annotated[int | None, Option(metavar="N", help="The random seed; 0 by default.")] = None,
    label_field: options.LabelField = None,
    units: options.Units = None,
    up: options.Up = None,
    crs: options.Crs = None,
    columns: options.Columns = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on labelled files, or teach one corrections."""
    from pointmill.config.classes import parse_classes
    from pointmill.config.documents import parse_overrides

    words = settings or []
    tiles = [word for word in words if fixes and ("=" not in word or Path(word).is_file())]
    pointmill.train(
        [data, *tiles] if tiles else data,
        out=out,
        classes=parse_classes(classes or []),
        time=time,
        steps=steps,
        epochs=epochs,
        seed=seed,
        init=init,
        fixes=fixes,
        processes=processes,
        resume=resume,
        device=device,
        label_field=label_field,
        units=units,
        up=up,
        crs=crs,
        columns=columns,
        settings=parse_overrides([word for word in words if word not in tiles]),
        overwrite=overwrite,
    )


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders or bundles.")],
    as_json: options.Json = False,
) -> None:
    """Show the scores and sizes of runs, and the settings that differ."""
    from pointmill.cli.tables import print_comparison

    (print_json if as_json else print_comparison)(pointmill.compare(runs))


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder of the bundle.")],
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="The weights to use, in place of the best.")
    ] = None,
    overwrite: options.OverwriteFiles = False,
) -> None:
    """Write a run's weights as a bundle, which needs no PyTorch."""
    from pointmill.progress import printable

    folder = pointmill.export(run, out, checkpoint=checkpoint, overwrite=overwrite)
    print(printable(f"The model is in {folder}"))


def import_model(
    config: Annotated[Path, Argument(help="The config of OpenPCDet, Open3D-ML or Paddle3D.")],
    weights: Annotated[Path, Argument(help="Its checkpoint: a .pth or a .pdparams file.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new run; the model goes in DIR/model.")],
    overwrite: options.OverwriteFiles = False,
) -> None:
    """Make a run of a detector that another tool trained."""
    from pointmill.progress import printable

    run = pointmill.import_model(config, weights, out=out, overwrite=overwrite)
    print(printable(f"The model is in {run.model_dir}"))


def quantize(
    run: Annotated[Path, Argument(help="The run folder of a trained model.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new run; the model goes in DIR/model.")],
    settings: options.Settings = None,
    mode: Annotated[
        str | None,
        Option(metavar="ptq|qat", help="Only calibrate, or train too. A length implies qat."),
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Settings of ours, or Paddle3D's for QAT.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="SPAN", help="How long to train; 2m by default.")
    ] = None,
    steps: options.Steps = None,
    processes: options.Processes = 1,
    resume: options.Resume = False,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Make an int8 model, and show what it costs and gains."""
    from pointmill.cli.tables import print_tradeoff
    from pointmill.config.documents import parse_overrides
    from pointmill.runtime.bundle import Bundle

    result = pointmill.quantize(
        run,
        out=out,
        mode=mode,
        config=config,
        time=time,
        steps=steps,
        device=device,
        processes=processes,
        settings=parse_overrides(settings or []),
        resume=resume,
        overwrite=overwrite,
    )
    if table := Bundle.open(result.model_dir).manifest.metrics.get("quantization"):
        (print_json if as_json else print_tradeoff)(table)
