"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import pointmill
from pointmill.cli import options

app = Typer(
    help="Train on labelled point clouds, then classify files of any size.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pointmill {pointmill.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The run folder.")] = Path("runs/demo"),
    task: Annotated[
        str, Option(metavar="NAME", help="segmentation or detection.")
    ] = "segmentation",
    device: options.Device = "auto",
) -> None:
    """Simulate some data, train on it, then score and draw a result."""
    from pointmill.cli.tables import print_evaluation
    from pointmill.pipelines.demo import run_demo

    result = run_demo(task, out, device)
    print_evaluation(result.evaluation)
    print(f"\nThe data is simulated.\nResult: {result.result}\nPicture: {result.picture}")


@app.command()
def train(
    data: Annotated[
        str, Argument(help="Labelled files; a KITTI, SemanticKITTI or nuScenes root; or a config.")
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
    processes: options.Processes = 1,
    resume: options.Resume = False,
    seed: Annotated[int | None, Option(metavar="N", help="The random seed; 0 by default.")] = None,
    label_field: options.LabelField = None,
    units: options.Units = None,
    columns: options.Columns = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on labelled files."""
    from pointmill.config.classes import parse_classes
    from pointmill.config.documents import parse_overrides

    pointmill.train(
        data,
        out=out,
        classes=parse_classes(classes or []),
        time=time,
        steps=steps,
        epochs=epochs,
        seed=seed,
        init=init,
        processes=processes,
        resume=resume,
        device=device,
        label_field=label_field,
        units=units,
        columns=columns,
        settings=parse_overrides(settings or []),
        overwrite=overwrite,
    )


@app.command()
def predict(
    model: Annotated[
        Path, Argument(help="A bundle, a run folder, aerial (built in), or a PaddleX folder.")
    ],
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs.")],
    out: Annotated[
        str,
        Option(
            metavar="PATH", help="A folder or, for one input, a file, whose suffix sets the format."
        ),
    ],
    keep: options.Keep = None,
    confidence: Annotated[
        bool, Option("--confidence", help="Add the probability of each point's class as a field.")
    ] = False,
    height: Annotated[
        bool, Option("--height", help="Add each point's height above the ground as a field.")
    ] = False,
    split_vegetation: Annotated[
        bool, Option("--split-vegetation", help="Write vegetation as 3, 4 and 5, by its height.")
    ] = False,
    vegetation_heights: Annotated[
        str | None,
        Option(metavar="LOW,MEDIUM", help="Split it at these heights in metres, not at 0.5,1.5."),
    ] = None,
    units: options.Units = None,
    columns: options.Columns = None,
    score_threshold: Annotated[
        float | None,
        Option(metavar="SCORE", help="For boxes: the least score to give, from 0 to 1."),
    ] = None,
    calib: Annotated[
        Path | None,
        Option(metavar="PATH", help="For KITTI's label files: a calibration or folder."),
    ] = None,
    suffix: Annotated[
        str | None,
        Option(metavar="EXT", help="Of results in a folder: json, csv, png or, for KITTI's, txt."),
    ] = None,
    topk: Annotated[
        int | None, Option(min=1, metavar="N", help="For images: how many classes to give.")
    ] = None,
    date_format: Annotated[
        str | None, Option(metavar="FORMAT", help="For time series: as in '%d/%m/%Y %H:%M'.")
    ] = None,
    batch_size: Annotated[
        int, Option(min=1, metavar="N", help="Images or tables to run at once.")
    ] = 1,
    trust: options.Trust = False,
    engine: options.Engine = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    tile_size: options.TileSize = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Classify the points of clouds, find the boxes in scans, or run a PaddleX model."""
    settings: dict[str, Any] = {
        "tile_size": tile_size,
        "keep": None if keep is None else _codes(keep),
        "units": units,
        "columns": columns,
        "confidence": confidence or None,
        "height": height or None,
        "split_vegetation": vegetation_heights or split_vegetation or None,
        "score_threshold": score_threshold,
        "calib": calib,
        "topk": topk,
        "date_format": date_format,
    }
    predictor = pointmill.Predictor(
        model,
        device=device,
        batch_size=batch_size,
        engine=engine,
        threads=threads,
        trust=trust,
        **{name: value for name, value in settings.items() if value is not None},
    )
    report = predictor.predict_files(inputs, out, scheduler=scheduler, suffix=suffix)
    if as_json:
        _print_json(report.to_dict())
    elif summary := report.summary(out):
        print(summary)
    raise Exit(2 if report.failed else 0)


@app.command()
def evaluate(
    model: Annotated[
        str, Argument(help="A bundle, a run, aerial, or a folder of results by any tool.")
    ],
    data: Annotated[str, Argument(help="Labelled files, or the root of a dataset.")],
    classes: options.Classes = None,
    save: Annotated[str | None, Option(metavar="DIR", help="Keep the results.")] = None,
    iou: Annotated[
        float | None,
        Option(metavar="SHARE", help="For boxes: the overlap that a match must exceed."),
    ] = None,
    keep: options.Keep = None,
    label_field: options.LabelField = None,
    units: options.Units = None,
    columns: options.Columns = None,
    engine: options.Engine = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    tile_size: options.TileSize = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on labelled files."""
    from pointmill.cli.tables import print_evaluation
    from pointmill.config.classes import parse_classes

    evaluation = pointmill.evaluate(
        model,
        data,
        classes=parse_classes(classes or []),
        save=save,
        device=device,
        engine=engine or "auto",
        threads=threads,
        tile_size=tile_size,
        keep=None if keep is None else _codes(keep),
        iou=iou,
        scheduler=scheduler,
        label_field=label_field,
        units=units,
        columns=columns,
    )
    if as_json:
        _print_json(evaluation.to_dict())
    else:
        print_evaluation(evaluation)
    raise Exit(2 if evaluation.failed else 0)


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder of the bundle.")],
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="The weights to use, in place of the best.")
    ] = None,
) -> None:
    """Write a run's weights as a bundle, which predicts without PyTorch."""
    print(f"The model is in {pointmill.export(run, out, checkpoint=checkpoint)}")


@app.command()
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
        (_print_json if as_json else print_tradeoff)(table)


@app.command()
def bench(
    model: Annotated[Path, Argument(help="Any model: a file, a folder, an archive, or aerial.")],
    sample: Annotated[
        Path | None,
        Argument(metavar="[INPUT]", help="What predict takes, or arrays in a .npy or .npz file."),
    ] = None,
    trust: options.Trust = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Time every engine that takes a model, and check that they agree."""
    from pointmill.cli.tables import print_bench
    from pointmill.predict.bench import bench

    figures = bench(model, sample, device=device, threads=threads, trust=trust)
    if as_json:
        _print_json(figures)
    else:
        print_bench(figures)


@app.command()
def inspect(
    path: Annotated[
        Path, Argument(help="A cloud, a folder of clouds, a config, a run or a model.")
    ],
    label_field: options.LabelField = None,
    units: options.Units = None,
    columns: options.Columns = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Describe a cloud, dataset, config, run or model."""
    from pointmill.cli.describe import describe
    from pointmill.cli.tables import print_description
    from pointmill.formats.source import Hints

    description = describe(path, Hints.of(units, columns, label_field, labelled=True), trust)
    if as_json:
        _print_json(description)
    else:
        print_description(description)
    raise Exit(2 if description.get("failed") else 0)


def _codes(keep: str) -> tuple[int, ...]:
    from pointmill.config.classes import parse_codes

    return () if keep.strip().lower() == "none" else parse_codes(keep, "--keep")


def _print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))
