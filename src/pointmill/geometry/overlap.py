"""Rotated box IoU, non-maximum suppression and points in boxes. Rows are `Boxes.values`."""

import numpy as np

from pointmill.geometry.jit import allocating_kernel


def paired_iou(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bird's-eye-view IoU and the 3D IoU of each row of `a` with the same row of `b`."""
    area = np.empty(len(a))
    _intersection_areas(_rows(a), _rows(b), area)
    top = np.minimum(a[:, 2] + a[:, 5] / 2, b[:, 2] + b[:, 5] / 2)
    volume = area * np.maximum(top - np.maximum(a[:, 2] - a[:, 5] / 2, b[:, 2] - b[:, 5] / 2), 0)

    def iou(intersection: np.ndarray, sides: slice) -> np.ndarray:
        union = a[:, sides].prod(axis=1) + b[:, sides].prod(axis=1) - intersection
        return np.asarray(intersection / np.maximum(union, 1e-12))

    return iou(area, slice(3, 5)), iou(volume, slice(3, 6))


def bev_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The matrix of bird's-eye-view IoU between every row of `a` and every row of `b`."""
    return paired_iou(a.repeat(len(b), axis=0), np.tile(b, (len(a), 1)))[0].reshape(len(a), len(b))


def nms(values: np.ndarray, most_iou: float, most: int) -> np.ndarray:
    """Non-maximum suppression: the first `most` rows that overlap no earlier kept footprint."""
    kept = np.empty(min(most, len(values)), np.int64)
    return kept[: _suppress(_rows(values), float(most_iou), kept)]


def box_of_points(
    points: np.ndarray, values: np.ndarray, lags: np.ndarray | None = None
) -> np.ndarray:
    """For each point, the first box that it is in, or -1. Columns after z do not matter.

    Rows that go on with vx and vy are taken as they were `lags` seconds before.
    """
    owners, moving = np.full(len(points), -1), np.zeros((len(values), 9))
    moving[:, : values.shape[1]] = np.nan_to_num(values)
    lags = np.zeros(len(points), np.float32) if lags is None else np.ascontiguousarray(lags, "f")
    _find_owners(np.ascontiguousarray(points, np.float32), lags, moving, owners)
    return owners


def _rows(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.float64)


@allocating_kernel
def _intersection_area(a: np.ndarray, b: np.ndarray, ring: np.ndarray) -> float:
    """The footprints' intersection area, by Sutherland-Hodgman clipping in the frame of `a`.

    `ring` is 2 x 9 x 2 of scratch space.
    """
    dx, dy = b[0] - a[0], b[1] - a[1]
    if 2 * (dx * dx + dy * dy) > a[3] * a[3] + a[4] * a[4] + b[3] * b[3] + b[4] * b[4]:
        return 0.0
    cos, sin = np.cos(a[6]), np.sin(a[6])
    x, y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin, count = np.cos(b[6] - a[6]), np.sin(b[6] - a[6]), 4
    for i in range(4):
        along = b[3] * (0.5 if i in (0, 3) else -0.5)
        across = b[4] * (0.5 if i < 2 else -0.5)
        ring[0, i, 0] = x + along * cos - across * sin
        ring[0, i, 1] = y + along * sin + across * cos
    for side in range(4):
        old, new, axis, sign, vertices = side % 2, 1 - side % 2, side // 2, 1 - 2 * (side % 2), 0
        for i in range(count):
            j = (i + 1) % count
            here = a[3 + axis] / 2 - sign * ring[old, i, axis]
            there = a[3 + axis] / 2 - sign * ring[old, j, axis]
            if here >= 0 and vertices < 9:
                ring[new, vertices, 0], ring[new, vertices, 1] = ring[old, i, 0], ring[old, i, 1]
                vertices += 1
            if here * there < 0 and vertices < 9:
                for k in range(2):
                    step = ring[old, j, k] - ring[old, i, k]
                    ring[new, vertices, k] = ring[old, i, k] + step * here / (here - there)
                vertices += 1
        count = vertices
    area = 0.0
    for i in range(count):
        j = (i + 1) % count
        area += ring[0, i, 0] * ring[0, j, 1] - ring[0, j, 0] * ring[0, i, 1]
    return abs(area) / 2


@allocating_kernel
def _intersection_areas(a: np.ndarray, b: np.ndarray, areas: np.ndarray) -> None:
    ring = np.empty((2, 9, 2))
    for i in range(len(a)):
        areas[i] = _intersection_area(a[i], b[i], ring)


@allocating_kernel
def _suppress(values: np.ndarray, most_iou: float, kept: np.ndarray) -> int:
    ring, count = np.empty((2, 9, 2)), 0
    for i in range(len(values)):
        free, box = count < len(kept), values[i]
        for k in range(count if free else 0):
            other = values[kept[k]]
            area = _intersection_area(box, other, ring)
            if area > most_iou * (box[3] * box[4] + other[3] * other[4] - area):
                free = False
                break
        if free:
            kept[count] = i
            count += 1
    return count


@allocating_kernel
def _find_owners(
    points: np.ndarray, lags: np.ndarray, values: np.ndarray, owners: np.ndarray
) -> None:
    for m in range(len(values) - 1, -1, -1):
        x, y, z, length, width, height, yaw, vx, vy = values[m]
        cos, sin = np.cos(yaw), np.sin(yaw)
        for i in range(len(points)):
            dx, dy = points[i, 0] + vx * lags[i] - x, points[i, 1] + vy * lags[i] - y
            if (
                abs(dx * cos + dy * sin) <= length / 2
                and abs(dy * cos - dx * sin) <= width / 2
                and abs(points[i, 2] - z) <= height / 2
            ):
                owners[i] = m
