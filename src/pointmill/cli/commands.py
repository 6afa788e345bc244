"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

from typing import Annotated

from typer import Exit, Option, Typer

import pointmill
from pointmill.cli import converting, predicting, products, serving, tracking, training, viewing

app = Typer(
    cls=products.Commands,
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


for name, summary in products.SUMMARIES.items():
    app.command(name, help=summary)(lambda: None)  # `Commands` makes the real one
for command in (
    predicting.predict,
    tracking.track,
    converting.convert,
    predicting.evaluate,
    training.demo,
    training.simulate,
    training.train,
    serving.serve,
    viewing.view,
    viewing.inspect,
    training.compare,
    training.import_model,
    training.export,
    training.quantize,
    predicting.bench,
):
    app.command(command.__name__.removesuffix("_model"))(command)
