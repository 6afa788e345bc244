"""Random numbers and random fields."""

import numpy as np

Rng = np.random.Generator


def spread(low: float, high: float, rng: Rng) -> float:
    """Uniform in the logarithm."""
    return float(low * (high / low) ** rng.random())


def bumps(axis: np.ndarray, length: float, rng: Rng) -> np.ndarray:
    """A smooth square field of unit variance, whose bumps are about `length` across."""
    spacing = max(length / 2, axis[1] - axis[0])
    knots = np.arange(axis[0] - 2 * spacing, axis[-1] + 3 * spacing, spacing)
    weights = np.exp(-np.minimum(((axis[:, None] - knots) / spacing) ** 2, 30)).astype(np.float32)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return np.asarray(weights @ rng.standard_normal((len(knots),) * 2, np.float32) @ weights.T)


def patches(axis: np.ndarray, length: float, share: float, rng: Rng) -> np.ndarray:
    """1 on about `share` of the square and 0 elsewhere, with soft edges."""
    field = bumps(axis, length, rng) + 0.3 * bumps(axis, length / 4, rng)
    return np.asarray(np.clip((np.quantile(field[::4, ::4], share) - field) * 4 + share, 0, 1))
