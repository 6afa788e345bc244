"""What a delivery check found, as figures and as the pictures of its page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import shapely
from PIL import Image, ImageDraw

from pointmill.collection.frame import Frame
from pointmill.collection.summary import UNSURE_BELOW
from pointmill.config.classes import code_name
from pointmill.geometry.grids import common_cells, hillshade
from pointmill.products.checkpoints import Checkpoints
from pointmill.progress import counted
from pointmill.visualization.colours import PAPER, WRONG, Colour, class_for_each, palette

CELL = 1.0  # metres
KINDS = "spike", "pit", "void", "unsure", "water"

_POINTS, _AREA, _VOID, _UNSURE, _HEIGHT, _KNOWN = range(6)  # the sums of an overview
_NOTES = {
    "spike": "Ground stands {:.1f} m above its surroundings.",
    "pit": "Ground lies {:.1f} m under its surroundings.",
    "void": "No points on {:,.0f} m².",
    "water": "No points on {:,.0f} m², beside water.",
    "unsure": "The model was unsure on {:,.0f} m².",
}
_MARKS: dict[str, Colour] = {"spike": WRONG, "pit": (0, 114, 178), "checkpoint": (0, 158, 115)}
_DOUBT, _WET = (230, 120, 0), (175, 205, 230)
_PICTURE_WIDTH, _MOST_MARKS, _MOST_LISTED = 560, 500, 8


@dataclass(frozen=True)
class Issue:
    """A doubtful place, in metres."""

    kind: str
    shape: shapely.Geometry
    size: float  # a height or an area

    @property
    def note(self) -> str:
        return _NOTES[self.kind].format(self.size)


@dataclass(frozen=True)
class Overview:
    """Layers of sums on a coarse grid, which add up over squares and files."""

    first: np.ndarray  # its first cell
    sums: np.ndarray  # layers x X x Y

    @classmethod
    def empty(cls, extent: np.ndarray) -> "Overview":
        return cls(extent[0], np.zeros((_KNOWN + 1, *np.ptp(extent, axis=0) + 1)))

    @classmethod
    def shrunk(cls, layers: np.ndarray, first: np.ndarray, factor: int) -> "Overview":
        for axis in (1, 2):
            coarse = (first[axis - 1] + np.arange(layers.shape[axis])) // factor
            layers = np.add.reduceat(layers, np.unique(coarse, return_index=True)[1], axis)
        return cls(first // factor, layers)

    def within(self, extent: np.ndarray) -> "Overview":
        """The part from one cell to another."""
        return Overview(
            extent[0], self.sums[:, *map(slice, extent[0] - self.first, extent[1] - self.first + 1)]
        )

    def add(self, other: "Overview") -> None:
        """Add the cells that the two have in common."""
        ours, theirs = common_cells(self.sums, other.sums, other.first - self.first)
        ours += theirs

    @property
    def area(self) -> float:
        """The square metres that have points. Voids do not count."""
        return float(self.sums[_AREA].sum() * CELL**2)

    @property
    def density(self) -> float:
        return float(self.sums[_POINTS].sum() / max(self.area, CELL**2))


@dataclass(frozen=True)
class Findings:
    """The results of a check. Lengths are in metres."""

    TEMPLATE: ClassVar[str] = "delivery.html"

    frame: Frame
    files: Mapping[str, tuple[float, float | None]]  # the area and the density of each
    overview: Overview
    overview_cell: float
    codes: np.ndarray
    issues: Sequence[Issue]  # by kind, and then the worst first
    void_side: float
    has_confidence: bool
    checkpoints: Checkpoints
    terrain: np.ndarray  # its height at each checkpoint, or NaN
    failed: Sequence[str]

    @cached_property
    def errors(self) -> np.ndarray:
        """The terrain's height less that of each checkpoint, or NaN."""
        return np.asarray(self.terrain - self.checkpoints.xyz[:, 2])

    @property
    def uncovered(self) -> list[str]:
        return [n for n, e in zip(self.checkpoints.names, self.errors, strict=True) if np.isnan(e)]

    @cached_property
    def colours(self) -> dict[str, Colour]:
        classes = class_for_each(np.flatnonzero(self.codes).tolist(), {})
        return dict(zip(classes.names, palette(classes), strict=True))

    def to_dict(self) -> dict[str, Any]:
        kinds = Counter(issue.kind for issue in self.issues)
        figures = {
            "points": int(self.codes.sum()),
            "area": self.overview.area,
            "density": round(self.overview.density, 3),
            "code_counts": {
                str(code): int(self.codes[code]) for code in np.flatnonzero(self.codes)
            },
            "spikes": kinds["spike"],
            "pits": kinds["pit"],
            "voids": kinds["void"],
            "void_area": sum(issue.size for issue in self.issues if issue.kind == "void"),
            "unsure": kinds["unsure"] if self.has_confidence else None,
        }
        return figures | ({"checkpoints": self._accuracy()} if len(self.errors) else {})

    def sentence(self) -> str:
        figures = self.to_dict()
        faults = ", ".join(counted(figures[f"{kind}s"], kind) for kind in KINDS[:3])
        text = f"It has {figures['density']:.3g} points per m², {faults}."
        if (accuracy := figures.get("checkpoints")) and accuracy["count"]:
            count, rmse, mean = (accuracy[key] for key in ("count", "rmse", "mean"))
            text += f" On {counted(count, 'checkpoint')}, the RMSE is {rmse:.3f} m"
            text += f" and the mean error {mean:+.3f} m."
        return text

    def content(self) -> dict[str, Any]:
        codes = np.flatnonzero(self.codes).tolist()
        listed = {
            kind: [(issue, self._place(issue)) for issue in self._of(kind)[:_MOST_LISTED]]
            for kind in KINDS
        }
        return {
            "figures": self.to_dict(),
            "classes": [
                (code, code_name(code).replace("_", " "), int(self.codes[code]), colour)
                for code, colour in zip(codes, self.colours.values(), strict=True)
            ],
            "listed": listed,
            "width": self.overview.sums.shape[1] * self.overview_cell,
            "unsure_below": UNSURE_BELOW,
            "marks": _MARKS,
            "void_colours": [("void", WRONG), ("void beside water", _WET)],
            "doubt": _DOUBT,
            **self._pictures(),
        }

    def _accuracy(self) -> dict[str, Any]:
        errors, plan = self.errors[~np.isnan(self.errors)], self.frame.metres_per_unit
        rows = zip(self.checkpoints.names, self.checkpoints.xyz.tolist(), self.errors, strict=True)

        def figure(value: float) -> float | None:
            return None if np.isnan(value) else round(float(value), 4)

        some = errors if len(errors) else np.array([np.nan])
        return {
            "count": len(errors),
            "mean": figure(some.mean()),
            "rmse": figure(np.sqrt(np.square(some).mean())),
            "p95": figure(np.quantile(np.abs(some), 0.95)),
            "points": [
                {
                    "name": name,
                    "x": round(x / plan, 3),
                    "y": round(y / plan, 3),
                    "error": figure(error),
                }
                for name, (x, y, _), error in rows
            ],
        }

    def _of(self, kind: str) -> list[Issue]:
        return [issue for issue in self.issues if issue.kind == kind]

    def _place(self, issue: Issue) -> str:
        point = issue.shape.representative_point()
        return ", ".join(f"{axis / self.frame.metres_per_unit:.1f}" for axis in point.coords[0])

    def _pictures(self) -> dict[str, Any]:
        from matplotlib import colormaps

        sums = self.overview.sums
        with np.errstate(invalid="ignore", divide="ignore"):
            light = hillshade(sums[_HEIGHT] / sums[_KNOWN], self.overview_cell)[..., None]
            density, unsure = sums[_POINTS] / sums[_AREA] / CELL**2, sums[_UNSURE] / sums[_POINTS]
        shaded = np.where(np.isnan(light), PAPER, 255 * light**1.2)
        densest = float(f"{2 * self.overview.density:.2g}") or 1.0
        ramp = colormaps["viridis"]
        dense = np.where(sums[_AREA, ..., None] > 0, 255 * ramp(density / densest)[..., :3], PAPER)
        weight = np.nan_to_num(unsure).clip(0, 1)[..., None] ** 0.7
        pale = 140 + shaded * 115 / 255
        pictures = {
            "terrain": self._picture(shaded),
            "density": self._picture(dense),
            "doubts": self._picture(pale * (1 - weight) + np.multiply(_DOUBT, weight)),
        }
        self._draw_voids(pictures["density"])
        draw = ImageDraw.Draw(pictures["terrain"])
        places = {kind: [i.shape.coords[0] for i in self._of(kind)] for kind in KINDS[:2]}
        for kind, own in (places | {"checkpoint": self.checkpoints.xyz[:, :2].tolist()}).items():
            for x, y in self._pixels(np.reshape(own[:_MOST_MARKS], (-1, 2))):
                draw.ellipse([x - 5, y - 5, x + 5, y + 5], outline=_MARKS[kind], width=2)
        steps = [
            (f"{f * densest:g}", tuple(ramp(f, bytes=True)[:3]))
            for f in (0.0, 0.25, 0.5, 0.75, 1.0)
        ]
        return pictures | {"density_legend": steps}

    @property
    def _zoom(self) -> int:
        return max(round(_PICTURE_WIDTH / max(self.overview.sums.shape[1:])), 1)

    def _picture(self, colours: np.ndarray) -> Image.Image:
        rows = colours.transpose(1, 0, 2)[::-1].repeat(self._zoom, 0).repeat(self._zoom, 1)
        return Image.fromarray(rows.astype(np.uint8))

    def _pixels(self, xy: np.ndarray) -> list[tuple[float, float]]:
        x, y = (xy / self.overview_cell - self.overview.first).T
        rows = self.overview.sums.shape[2] - y
        return list(zip((x * self._zoom).tolist(), (rows * self._zoom).tolist(), strict=True))

    def _draw_voids(self, picture: Image.Image) -> None:
        mask = Image.new("L", picture.size)
        for kind, colour in (("water", _WET), ("void", WRONG)):
            draw = ImageDraw.Draw(mask)
            draw.rectangle((0, 0, *mask.size), 0)
            for polygon in shapely.get_parts(np.array([i.shape for i in self._of(kind)], object)):
                for number, ring in enumerate([polygon.exterior, *polygon.interiors]):
                    draw.polygon(self._pixels(np.array(ring.coords)), 0 if number else 255)
            picture.paste(colour, mask=mask)
