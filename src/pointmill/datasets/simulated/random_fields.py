"""Random numbers and random fields."""

import numpy as np

Rng = np.random.Generator


def spread(low: float, high: float, rng: Rng) -> float:
    """A log-uniform random number between `low` and `high`."""
    return float(low * (high / low) ** rng.random())


def bumps(axis: np.ndarray, length: float, rng: Rng) -> np.ndarray:
    """A smooth random field on a square, of unit variance, with bumps about `length` across."""
    spacing = max(length / 2, axis[1] - axis[0])
    knots = np.arange(axis[0] - 2 * spacing, axis[-1] + 3 * spacing, spacing)
    weights = np.exp(-np.minimum(((axis[:, None] - knots) / spacing) ** 2, 30)).astype(np.float32)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return np.asarray(weights @ rng.standard_normal((len(knots),) * 2, np.float32) @ weights.T)


def patches(axis: np.ndarray, length: float, fraction: float, rng: Rng) -> np.ndarray:
    """A random mask with soft edges: 1 on about `fraction` of the square, and 0 elsewhere."""
    field = bumps(axis, length, rng) + 0.3 * bumps(axis, length / 4, rng)
    return np.asarray(
        np.clip((np.quantile(field[::4, ::4], fraction) - field) * 4 + fraction, 0, 1)
    )
