"""The viewer's 3D scene and its controls."""

import html
import webbrowser
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from matplotlib import colormaps

from pointmill.boxes import Boxes, edges
from pointmill.cloud import CONFIDENCE, HEIGHT, PointCloud, class_codes, scalar_field
from pointmill.config.classes import IGNORED, UNLABELLED_CODES, Classes
from pointmill.errors import PointmillError
from pointmill.progress import printable
from pointmill.viewer.access import PrivateServer
from pointmill.viewer.excerpt import DIFFERENT, RGB, SAME, UNCOMPARED, Excerpt
from pointmill.visualization.colours import (
    INK,
    RIGHT,
    UNSCORED,
    WRONG,
    Colour,
    class_for_each,
    colours_of,
    css,
    distinct_colour,
    palette,
)
from pointmill.visualization.top_view import TopView

# The viewer's colour modes: class, height, intensity, RGB, confidence and difference.

_RELIEF_CELLS = 1500  # along the longer side
_VERDICTS = {
    SAME: ("same", RIGHT),
    DIFFERENT: ("different", WRONG),
    UNCOMPARED: ("not compared", UNSCORED),
}


@dataclass(frozen=True)
class Colouring:
    """A colour for each point, and its legend."""

    colours: np.ndarray  # N x 3 bytes
    key: str = ""  # HTML


def colourings(
    excerpt: Excerpt, classes: Classes, verdicts: np.ndarray | None
) -> dict[str, Callable[[], Colouring]]:
    """The colour modes that the cloud has the fields for, by name. The first is the default."""
    cloud, modes = excerpt.cloud, dict[str, Callable[[], Colouring]]()
    codes = class_codes(cloud)
    filled = {name for name, values in cloud.fields.items() if values.any()}
    if verdicts is not None:
        modes["difference"] = partial(_differences, cloud, verdicts)
    if not np.isin(codes, UNLABELLED_CODES).all() or codes.min() != codes.max():
        modes["class"] = lambda: Colouring(_shaded(colours_of(codes, classes), cloud))
    modes["height"] = partial(_ramp, cloud.xyz[:, 2], "viridis", " m")
    if HEIGHT in filled:
        modes["height above ground"] = partial(_ramp, scalar_field(cloud, HEIGHT), "viridis", " m")
    if "intensity" in filled:
        modes["intensity"] = partial(_ramp, scalar_field(cloud, "intensity"), "cividis")
    if cloud.fields.keys() >= set(RGB) and filled & set(RGB):
        modes["rgb"] = partial(_rgb, cloud)
    if CONFIDENCE in filled:
        modes["confidence"] = partial(
            _ramp, scalar_field(cloud, CONFIDENCE), "plasma_r", ends=(0.5, 1)
        )
    return modes


def swatch(colour: Colour) -> str:
    style = f"display: inline-block; width: 12px; height: 12px; background: {css(colour)}"
    return f'<span style="{style}; outline: 1px solid #0003"></span>'


def _differences(cloud: PointCloud, verdicts: np.ndarray) -> Colouring:
    table = np.array([colour for _, colour in _VERDICTS.values()])
    fractions = np.bincount(verdicts, minlength=len(table)) / len(verdicts)
    key = (f"{swatch(ink)} {name}: {fractions[n]:.1%}" for n, (name, ink) in _VERDICTS.items())
    return Colouring(_shaded(table[verdicts], cloud), "<br>".join(key))


def _shaded(colours: np.ndarray, cloud: PointCloud) -> np.ndarray:
    """Add relief shading, since points of one colour show no shape by themselves."""
    lit = colours * TopView(cloud.xyz, _RELIEF_CELLS).lighting[:, None].astype(np.float32)
    return np.asarray(lit.clip(0, 255).astype(np.uint8))


def _ramp(
    values: np.ndarray, name: str, unit: str = "", ends: tuple[float, float] | None = None
) -> Colouring:
    """Colour values by a colour map, by default without the extremes, which are often strays."""
    known = values[np.isfinite(values)]
    low, high = ends or (np.quantile(known, [0.01, 0.99]) if len(known) else (0, 1))
    ramp = colormaps[name].with_extremes(bad=css(UNSCORED))
    colours = ramp((values - np.float64(low)) / ((high - low) or 1), bytes=True)[:, :3]
    stops = ", ".join(css(stop[:3]) for stop in ramp(np.linspace(0, 1, 9), bytes=True))
    bar = f'<div style="height: 12px; background: linear-gradient(to right, {stops})"></div>'
    ticks = f'{low:.5g}{unit}<span style="float: right">{high:.5g}{unit}</span>'
    return Colouring(colours, bar + ticks)


def _rgb(cloud: PointCloud) -> Colouring:
    """The file's own RGB colours, from 16 bits, 8 bits or fractions."""
    rgb = np.nan_to_num(np.column_stack([scalar_field(cloud, name) for name in RGB]))
    top = next((top for top in (1, 255) if rgb.max() <= top), 65535)
    return Colouring((rgb * np.float32(255 / top)).clip(0, 255).round().astype(np.uint8))


# The viewer's 3D scene and its controls.

_TEXT = '<div style="padding: 2px 12px 6px; font-size: 13px; overflow-wrap: anywhere">{}</div>'
_BESIDE_NEXT_ROW = '<div style="height: 0; text-align: right; padding-right: 14px">{}</div>'


class Window:
    """The viewer's page, served at `port` or the next free one until it is closed."""

    def __init__(
        self, excerpt: Excerpt, classes: Classes | None, colour: str | None, port: int
    ) -> None:
        cloud, codes = excerpt.cloud, class_codes(excerpt.cloud)
        verdicts = excerpt.verdicts(classes) if "reference" in cloud.fields else None
        classes = classes or class_for_each(np.unique(codes).tolist(), {}, excerpt.has_las_codes)
        self._modes = colourings(excerpt, classes, verdicts)
        colour = (colour or next(iter(self._modes))).lower()
        if colour not in self._modes:
            raise PointmillError(
                f"{excerpt.name} cannot be coloured by {colour}. Use: {', '.join(self._modes)}."
            )

        self._access = access = PrivateServer(port)
        self._server, self.address = access.viser, access.address
        self._gui = gui = self._server.gui
        gui.configure_theme(show_share_button=False, show_logo=False)
        self._server.scene.configure_environment_map(None)  # nothing here is lit by it
        name = html.escape(printable(excerpt.name))
        gui.add_html(_TEXT.format(f"<b>{name}</b><br>{excerpt.summary}"))
        self._colour = gui.add_dropdown("Colour by", list(self._modes), initial_value=colour)
        self._key = gui.add_html("")
        self._size = gui.add_slider("Point size", 0.2, 5, 0.1, 1.0)
        self._only = gui.add_checkbox("Only differences", False, visible=verdicts is not None)

        # Map coordinates do not fit in float32, so the scene has its origin in the cloud.
        low, high = np.quantile(cloud.xyz[:: len(cloud) // 100_000 + 1], [0.01, 0.99], axis=0)
        self._origin, reach = (low + high) / 2, max(float(np.linalg.norm(high - low)), 1e-3)
        self._aim_camera(reach)
        self._spacing = _spacing(cloud.xyz, reach)
        self._serials = count()
        self._parts: list[tuple[Any, np.ndarray]] = []  # with the numbers of their points
        self._add_points(cloud.xyz, classes, classes.index_of_code[codes], verdicts)
        self._colour.on_update(lambda _: self._paint())
        self._size.on_update(lambda _: self._resize())

    def add_boxes(self, title: str, boxes: Boxes, names: list[str] | None) -> None:
        """Add a layer of boxes, coloured by their class's index in `names`, or else black."""
        with self._gui.add_folder(printable(title)):
            scored = bool((boxes.scores != 1).any())
            threshold = self._gui.add_slider("Least score", 0.0, 1.0, 0.01, 0.0, visible=scored)
            for name in np.unique(boxes.names).tolist():
                class_boxes = boxes[boxes.names == name]
                colour = distinct_colour(names.index(name)) if names else INK
                lines = self._server.scene.add_line_segments(
                    f"/boxes/{next(self._serials)}",
                    self._segments(class_boxes),
                    colour,
                    thickness=2.5 if names else 1.5,
                    thickness_units="screen",
                )
                self._add_legend_row(
                    f"{name}: {len(class_boxes):,}", colour, partial(setattr, lines, "visible")
                )
                threshold.on_update(partial(self._filter_by_score, lines, class_boxes))

    def open_in_browser(self) -> None:
        webbrowser.open(self._access.single_use_address())

    def wait(self) -> None:
        self._server.sleep_forever()

    def close(self) -> None:
        self._access.close()

    def _aim_camera(self, reach: float) -> None:
        camera = self._server.initial_camera
        camera.position, camera.look_at = (0, -0.42 * reach, 0.42 * reach), (0, -0.08 * reach, 0)
        camera.near, camera.far = reach / 5000, reach * 50

    def _add_points(
        self,
        xyz: np.ndarray,
        classes: Classes,
        numbers: np.ndarray,
        verdicts: np.ndarray | None,
    ) -> None:
        """Add the points by class, with those that differ apart so that the rest can be hidden."""
        colouring = self._modes[self._colour.value]()
        self._key.content = _TEXT.format(colouring.key)
        differs = np.zeros(len(xyz), bool) if verdicts is None else verdicts == DIFFERENT
        titles = [
            f"{name} ({', '.join(map(str, codes))})" for name, codes in classes.as_dict().items()
        ]
        legend = dict(enumerate(zip(titles, palette(classes), strict=True)))
        with self._gui.add_folder("Classes", visible="class" in self._modes):
            for number, (title, colour) in (legend | {IGNORED: ("other codes", UNSCORED)}).items():
                parts = {}
                for different in (False, True):
                    if len(indices := np.flatnonzero((numbers == number) & (differs == different))):
                        parts[different] = self._server.scene.add_point_cloud(
                            f"/points/{next(self._serials)}",
                            (xyz[indices] - self._origin).astype(np.float32),
                            colouring.colours[indices],
                            point_size=self._spacing,
                            precision="float32",
                            point_shading="flat",
                        )
                        self._parts.append((parts[different], indices))
                if parts:
                    self._add_class(title, colour, parts)

    def _add_class(self, title: str, colour: Colour, parts: Mapping[bool, Any]) -> None:
        def show(_: object) -> None:
            for different, part in parts.items():
                part.visible = checkbox.value and (different or not self._only.value)

        checkbox = self._add_legend_row(title, colour, show)
        self._only.on_update(show)

    def _add_legend_row(self, title: str, colour: Colour, show: Callable[[bool], None]) -> Any:
        """Add a row to the legend, and return its checkbox."""
        self._gui.add_html(_BESIDE_NEXT_ROW.format(swatch(colour)))
        checkbox = self._gui.add_checkbox(printable(title), True)
        checkbox.on_update(lambda _: show(checkbox.value))
        return checkbox

    def _paint(self) -> None:
        colouring = self._modes[self._colour.value]()
        with self._server.atomic():
            for part, indices in self._parts:
                part.colors = colouring.colours[indices]
            self._key.content = _TEXT.format(colouring.key)

    def _resize(self) -> None:
        for part, _ in self._parts:
            part.point_size = self._spacing * self._size.value

    def _filter_by_score(self, lines: Any, boxes: Boxes, event: Any) -> None:
        lines.points = self._segments(boxes[boxes.scores >= event.target.value])

    def _segments(self, boxes: Boxes) -> np.ndarray:
        """The edges, and a line from the middle of the top to its front for the heading."""
        ends = edges(boxes.values)
        heading = np.stack([ends[:, 4:8, 0].mean(axis=1), ends[:, 7].mean(axis=1)], axis=1)
        return np.asarray(np.vstack([ends.reshape(-1, 2, 3), heading]) - self._origin, np.float32)


def _spacing(xyz: np.ndarray, reach: float) -> float:
    """The typical point spacing in metres. Drawn at this size, points close into surfaces."""
    stride, side = len(xyz) // 200_000 + 1, reach / 100
    x, y = (xyz[::stride, :2] // side).T
    _, cell, counts = np.unique(x + 1j * y, return_inverse=True, return_counts=True)
    return float(1.5 * side / np.sqrt(stride * np.median(counts[cell])))
