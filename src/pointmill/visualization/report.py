"""Rendering the HTML report. Jinja escapes every value, so names stay text."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from PIL import Image

import pointmill
from pointmill.config.documents import to_yaml
from pointmill.outputs import Output
from pointmill.progress import warnings_so_far
from pointmill.visualization.colours import INK, Colour, css, distinct_colour

# Line charts, as SVG. Their legends are left to the page, which can set any script.

History = Mapping[str, Sequence[Sequence[float]]]  # steps and values, by TensorBoard's tag

_MOST_POINTS = 400  # of a line
_MOST_MARKED = 20
_SCORES = {"miou": "mIoU", "ap": "3D AP", "nds": "NDS"}


@dataclass(frozen=True)
class Line:
    name: str
    colour: Colour
    points: np.ndarray  # N x 2


@dataclass(frozen=True)
class Chart:
    """A line chart with a title and axis labels."""

    title: str
    lines: Sequence[Line]
    axes: tuple[str, str]
    percent: bool = False  # whether both axes run from 0 to 100

    @property
    def legend(self) -> list[tuple[str, Colour]]:
        return [(line.name, line.colour) for line in self.lines]

    def svg(self) -> bytes:
        from matplotlib import style
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        with style.context(["default", {"svg.fonttype": "none", "font.size": 9}]):
            figure = Figure((3.9, 2.9))
            plot = figure.add_axes((0.17, 0.16, 0.79, 0.8))
            for line in self.lines:
                points = line.points[:: -(len(line.points) // _MOST_POINTS + 1)]
                marker = "o" if len(points) <= _MOST_MARKED else ""
                plot.plot(*points.T, color=np.divide(line.colour, 255), marker=marker, ms=3)
            plot.set(xlabel=self.axes[0], ylabel=self.axes[1])
            if self.percent:
                plot.set(xlim=(0, 100), ylim=(0, 102))
            plot.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
            plot.spines[["top", "right"]].set_visible(False)
            plot.grid(alpha=0.25)
            figure.savefig(stream := io.BytesIO(), format="svg")
        return stream.getvalue()


def learning_curves(history: History, colours: Mapping[str, Colour]) -> list[Chart]:
    """Charts of loss, validation scores and learning rate. `colours` has each class's colour.

    A run that took no steps has none.
    """
    if "train/loss" not in history:
        return []
    points = {tag: np.array(rows) for tag, rows in history.items()}
    scores: list[Line] = []
    for tag in (tag for tag in points if tag.startswith("val/")):
        kind, _, name = tag.removeprefix("val/").partition("/")
        if name:
            name = name if kind in ("iou", "ap") else f"{kind}/{name}"
            scores.append(Line(name, colours.get(name, distinct_colour(len(scores))), points[tag]))
        else:
            scores.append(Line(_SCORES.get(kind, kind), INK, points[tag]))

    def single(title: str, tag: str) -> Chart:
        return Chart(title, [Line("", distinct_colour(0), points[tag])], ("Step", ""))

    return [
        single("Training loss", "train/loss"),
        *([Chart("Validation", scores, ("Step", "Score, %"))] if scores else []),
        single("Learning rate", "train/learning_rate"),
    ]


# Rendering the HTML report. Jinja escapes every value, so names stay text.

REPORT = "report.html"
MOST_PICTURED = 4  # tiles or frames

_LONGEST_SETTINGS = 100_000  # characters; a config may list every file


class ReportData(Protocol):
    """The results that a task shows in its report."""

    TEMPLATE: ClassVar[str]

    @property
    def colours(self) -> dict[str, Colour]:
        """The colour of each class, by name."""

    @property
    def failed(self) -> Sequence[str]:
        """The errors of the files that were left out."""

    def content(self) -> dict[str, Any]:
        """The variables that the template needs besides this object itself."""


@dataclass(frozen=True)
class Page:
    """A report to write, with the content that all tasks have in common."""

    output: Output
    title: str
    subject: str  # a sentence on what was scored
    settings: Mapping[str, Any]
    history: History = field(default_factory=dict)
    advice: str = ""  # on whether a model is ready

    @property
    def path(self) -> Path:
        return self.output.path

    def write(self, findings: ReportData) -> None:
        import jinja2

        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters.update(address=_data_url, css=css, figure=_figure)
        text = templates.get_template(findings.TEMPLATE).render(
            findings.content(),
            findings=findings,
            warnings=[own for own in warnings_so_far() if own not in findings.failed],
            page=self,
            curves=learning_curves(self.history, findings.colours),
            settings=to_yaml(self.settings),
            longest_settings=_LONGEST_SETTINGS,
            version=pointmill.__version__,
            now=datetime.now(),
        )
        with self.output.open() as stream:
            stream.write(text.encode(errors="backslashreplace"))


def _data_url(picture: Image.Image | bytes) -> str:
    """A data URL of an image, or of an SVG drawing."""
    if isinstance(picture, bytes):
        return f"data:image/svg+xml;base64,{base64.b64encode(picture).decode()}"
    picture.save(
        stream := io.BytesIO(), "WEBP", lossless=True, method=1, quality=0
    )  # the least effort
    return f"data:image/webp;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _figure(value: float | None, form: str = ".1f") -> str:
    return "\N{EN DASH}" if value is None else format(value, form)
