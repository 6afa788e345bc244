"""Boxes on a grid, as OpenPCDet, Open3D-ML and Paddle3D write them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pointmill.boxes import wrap_angle
from pointmill.detection.box_coder import (
    IGNORED,
    SPEED_UNIT,
    Anchors,
    Candidates,
    Centres,
    Matching,
    Targets,
    best_scores,
    place_units,
)
from pointmill.detection.published.conventions import Anchor, Conventions
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.pillars import Grid

Channels = list[list[object]]  # what each means, whatever the other classes; by part

_MOST_GROWTH = 30  # a logarithm that keeps sizes finite


class PublishedAnchors(Anchors):
    """Anchors that each have a score for every class. A class that has none gets two."""

    def __init__(self, spec: DetectionSpec, rules: Conventions, matching: Matching = None) -> None:
        super().__init__(spec, matching)
        self._spec, self._rules, self._whole = (
            spec,
            rules,
            spec.whole_grid.coarser(spec.network.output_stride),
        )
        numbers, cell = _numbers(spec), self._whole.cell
        anchors = [own for own in rules.anchors if own.name.casefold() in numbers]
        middle = self._whole.x + cell / 2, self._whole.y + cell / 2
        anchors += [
            Anchor(name=name, shape=spec.shapes[name], yaw=yaw, first=middle, step=(cell, cell))
            for name in spec.classes
            if all(own.name.casefold() != name.casefold() for own in rules.anchors)
            for yaw in (0, np.pi / 2)
        ]
        self._anchors = np.array([[0, 0, a.shape[3], *a.shape[:3], a.yaw] for a in anchors])
        self._classes = np.array([numbers[own.name.casefold()] for own in anchors])
        self._firsts = np.array([own.first for own in anchors], np.float32)
        self._steps = np.array([own.step for own in anchors], np.float32)
        self.channels: Channels = [
            [(own, name) for own in anchors for name in numbers],
            [(own, n) for own in anchors for n in range(self.width)],
        ]
        self.boxes, self.scores = len(anchors), len(anchors) * len(spec.classes)
        ends = np.array([[0, 0], [self._whole.columns, self._whole.rows]])[:, None]
        self._drift = float(np.abs(self._firsts - middle + ends * (self._steps - cell)).max())

    def encode(self, values: np.ndarray, classes: np.ndarray, grid: Grid) -> Targets:
        found = super().encode(values, classes, grid)
        is_own = np.eye(len(self._spec.classes), dtype=np.float32)[self._classes]
        scores = np.where(
            found.scores[..., None] == IGNORED, IGNORED, found.scores[..., None] * is_own
        )
        codes, anchors = found.codes, self._placed(found.rows, grid)
        if self._rules.from_base:
            codes[:, 2] -= np.expm1(codes[:, 5]) / 2
        yaw = anchors[:, 6] + codes[:, 6]
        true = yaw + np.pi * codes[:, 7]
        codes[:, 7] = np.cos(self._headed(yaw, np.zeros(len(yaw), bool)) - true) < 0
        return replace(found, scores=scores.reshape(len(scores), -1))

    def candidates(
        self, flat: np.ndarray, grid: Grid, least: float, canvas: np.ndarray
    ) -> Iterator[Candidates]:
        rules, most = self._rules, self._spec.network.candidates
        logits = flat[: self.scores].reshape(self.boxes, -1, flat.shape[1])
        is_filtered = rules.limits or rules.empty_pillars is not None
        best, scores = best_scores(logits.max(axis=1), least, None if is_filtered else most)
        slots, cells = np.divmod(best, flat.shape[1])
        anchors = self._placed(cells * self.boxes + slots, grid)
        codes = (
            flat[self.scores :].reshape(self.boxes, self.width, -1)[slots, :, cells].astype(float)
        )
        place = anchors[:, :3] + codes[:, :3] * place_units(anchors)
        size = anchors[:, 3:6] * np.exp(codes[:, 3:6].clip(-_MOST_GROWTH, _MOST_GROWTH))
        place[:, 2] -= rules.from_base * anchors[:, 5] / 2
        is_kept = _within(place, rules) & self._has_points(anchors, grid, canvas)
        place[:, 2] += rules.from_base * size[:, 2] / 2
        yaw = wrap_angle(self._headed(anchors[:, 6] + codes[:, 6], codes[:, 7] > 0))
        kept = np.flatnonzero(is_kept)[:most]
        values, each = (
            np.column_stack([place, size, yaw])[kept],
            logits[slots[kept], :, cells[kept]],
        )
        if not rules.by_class:
            yield values, each.argmax(axis=1), scores[kept]
        for number, own in enumerate(each.T if rules.by_class else ()):
            best, scores = best_scores(own, least, None)
            yield values[best], np.full(len(best), number), scores

    def _headed(self, yaw: np.ndarray, direction: np.ndarray) -> np.ndarray:
        start = self._rules.heading
        if start is None:
            return yaw
        if isinstance(start, str):
            return np.asarray(yaw + np.pi * ((yaw < -np.pi / 2) ^ direction))
        return np.asarray((yaw - start) % np.pi + start + np.pi * direction)

    def _placed(self, rows: np.ndarray, grid: Grid) -> np.ndarray:
        cells, slots = np.divmod(rows, self.boxes)
        steps = np.column_stack(np.divmod(cells, grid.columns)[::-1]) + self._whole.offset_of(grid)
        anchors = self._anchors[slots]
        anchors[:, :2] = steps.astype(np.float32) * self._steps[slots] + self._firsts[slots]
        return np.asarray(anchors)

    def _has_points(self, anchors: np.ndarray, grid: Grid, canvas: np.ndarray) -> np.ndarray | bool:
        """Whether enough pillars lie under each, but for its first row and column."""
        if self._rules.empty_pillars is None:
            return True
        sums, own = (canvas > 0).cumsum(axis=0).cumsum(axis=1), anchors.astype(np.float32)
        is_along = np.abs(np.cos(own[:, 6:])) > np.abs(np.sin(own[:, 6:]))
        half = np.where(is_along, own[:, 3:5], own[:, 4:2:-1]) / 2
        corner, cell = np.array([grid.x, grid.y], "f"), np.float32(self._spec.network.pillar_size)
        (x, y), (east, north) = (
            np.floor((end - corner) / cell).astype(int).clip(0, np.array(sums.shape[::-1]) - 1).T
            for end in (own[:, :2] - half, own[:, :2] + half)
        )
        under = sums[north, east] - sums[north, x] - sums[y, east] + sums[y, x]
        return np.asarray(under > self._rules.empty_pillars)


class PublishedCentres(Centres):
    """Heat maps in several heads, each with a box of its own. Other classes share one more.

    A code is the place from the cell's corner in cells, z, the logarithms of the size, the
    heading's cosine and sine, and any velocity.
    """

    def __init__(self, spec: DetectionSpec, rules: Conventions) -> None:
        super().__init__(spec)
        numbers = _numbers(spec)
        heads = [
            [numbers[n] for n in map(str.casefold, own) if n in numbers] for own in rules.heads
        ]
        heads.append([n for n in numbers.values() if not any(n in own for own in heads)])
        self._heads, self._rules = [np.array(own) for own in heads if own], rules
        self._usual = np.tile([0, 0, 0, 1, 1, 1, 0], (len(numbers), 1))
        parts = [2, 1, 3, 2, *[2] * rules.velocity]
        self.boxes, self.width = len(self._heads), sum(parts)
        self.scores = sum(map(len, self._heads))
        kept, names = [n for n, own in enumerate(heads) if own], [*numbers]
        self.channels: Channels = [[names[n] for n in own] for own in self._heads]
        self.channels += [
            [(head, part, n) for n in range(width)]
            for head in kept
            for part, width in enumerate(parts)
        ]
        self.loss_weights = (1,) * 8 + (0.2,) * (self.width - 8)
        self.int8_weights = (0.25, 0.25, 1, 1, 1, 1) + (0.25,) * (self.width - 6)

    @property
    def parts(self) -> list[int]:
        return [*map(len, self.channels)]

    def encode(self, values: np.ndarray, classes: np.ndarray, grid: Grid) -> Targets:
        each = []
        for number, head in enumerate(self._heads):
            own = np.isin(classes, [*head, IGNORED])
            found = super().encode(values[own], classes[own], grid)
            codes = np.full((len(found.rows), self.width), np.nan)
            codes[:, 8 : 8 + 2 * self._moves] = found.codes[:, 10:] * SPEED_UNIT
            codes[:, :8] = found.codes[:, [0, 1, 2, 3, 4, 5, 8, 9]]
            codes[:, :2] = codes[:, :2] / grid.cell + 0.5
            each.append(
                (found.scores[:, head], found.rows * self.boxes + number, codes, found.weights)
            )
        scores, *others = zip(*each, strict=True)
        return Targets(np.hstack(scores), *map(np.concatenate, others))

    def candidates(
        self, flat: np.ndarray, grid: Grid, least: float, canvas: np.ndarray
    ) -> Iterator[Candidates]:
        logits = np.split(flat[: self.scores], np.cumsum([*map(len, self._heads)])[:-1])
        all_codes = flat[self.scores :].reshape(self.boxes, self.width, -1)
        for head, own, own_codes in zip(self._heads, logits, all_codes, strict=True):
            best, scores = best_scores(own, least, self._rules.peaks)
            slots, cells = np.divmod(best, flat.shape[1])
            codes = own_codes[:, cells].T.astype(float)
            xy = grid.middles(cells) + (codes[:, :2] - 0.5) * grid.cell
            size = np.exp(codes[:, 3:6].clip(-_MOST_GROWTH, _MOST_GROWTH))
            yaw, velocity = np.arctan2(codes[:, 7], codes[:, 6]), codes[:, 8 : 8 + 2 * self._moves]
            values = np.column_stack([xy, codes[:, 2], size, yaw, velocity])
            kept = np.flatnonzero(_within(values[:, :3], self._rules))[: self._most]
            yield values[kept], head[slots[kept]], scores[kept]


def _numbers(spec: DetectionSpec) -> dict[str, int]:
    return {name.casefold(): number for number, name in enumerate(spec.classes)}


def _within(places: np.ndarray, rules: Conventions) -> np.ndarray:
    low, high = np.reshape(rules.limits or [-np.inf] * 3 + [np.inf] * 3, (2, 3))
    return np.asarray(((places >= low) & (places <= high)).all(axis=1))
