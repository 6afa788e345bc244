"""The curve of a hanging wire, and its fit to points."""

from dataclasses import dataclass, replace

import numpy as np

# What is expected of the square terms before any point is seen, as a mean and a deviation in 1 / m.
_SAG, _SWAY = (4e-4, 3e-3), (0.0, 3e-5)
_NOISE = 0.07  # metres


@dataclass(frozen=True)
class Catenary:
    """A wire in a plane that the wind may tilt. Places on it go by their metres along the plan."""

    origin: np.ndarray  # x and y
    heading: np.ndarray  # a unit vector in plan
    sway: np.ndarray  # the polynomial of its distance to the left, the constant first
    rise: np.ndarray  # likewise for z, up to the square term, which settles all the others
    start: float
    end: float

    @classmethod
    def through(cls, xyz: np.ndarray) -> "Catenary":
        """The least-squares fit to two or more points."""
        origin = xyz[:, :2].mean(axis=0)
        x, y = (xyz[:, :2] - origin).T
        angle = np.arctan2(2 * x @ y, x @ x - y @ y) / 2
        cos, sin = np.cos(angle), np.sin(angle)
        along = x * cos + y * sin
        terms = np.array([np.ones(len(x)), along, along**2])
        sway, rise = _solved(terms, y * cos - x * sin, *_SWAY), _solved(terms, xyz[:, 2], *_SAG)
        for _ in range(2 * (np.ptp(along) > 60)):
            rise = _solved(terms, xyz[:, 2] - _hanging(rise, along) + rise @ terms, *_SAG)
        return cls(origin, np.array([cos, sin]), sway, rise, along.min(), along.max())

    @property
    def length(self) -> float:
        """In plan."""
        return self.end - self.start

    @property
    def sag(self) -> float:
        """The most that it hangs under the straight line between its ends."""
        z = _hanging(self.rise, np.linspace(self.start, self.end, 41))
        return float((np.linspace(z[0], z[-1], 41) - z).max())

    def between(self, start: float, end: float) -> "Catenary":
        return replace(self, start=start, end=end)

    def along(self, xy: np.ndarray) -> np.ndarray:
        return np.asarray((xy[..., :2] - self.origin) @ self.heading)

    def at(self, along: np.ndarray) -> np.ndarray:
        (cos, sin), left = (
            self.heading,
            self.sway[0] + (self.sway[1] + self.sway[2] * along) * along,
        )
        x, y = self.origin[0] + along * cos - left * sin, self.origin[1] + along * sin + left * cos
        return np.stack([x, y, _hanging(self.rise, along)], axis=-1)

    def samples(self, step: float) -> np.ndarray:
        """Places from end to end, at most a step apart in plan."""
        return self.at(np.linspace(self.start, self.end, int(self.length / step) + 2))

    def distances(self, xyz: np.ndarray) -> np.ndarray:
        """How far points that are near it lie from it, were it endless."""
        x, y, z = (xyz - self.at(along := self.along(xyz))).T
        return np.asarray(np.sqrt(x * x + y * y + z * z / (1 + self.slope(along) ** 2)))

    def offsets(self, xyz: np.ndarray) -> np.ndarray:
        """How far points lie to the left of it, and above it."""
        steps = xyz - self.at(self.along(xyz))
        return np.column_stack([steps[:, :2] @ (self.heading[::-1] * [-1, 1]), steps[:, 2]])

    def slope(self, along: np.ndarray | float) -> np.ndarray:
        return np.asarray(self.rise[1] + 2 * self.rise[2] * along)


def _solved(terms: np.ndarray, values: np.ndarray, mean: float, deviation: float) -> np.ndarray:
    weight = (_NOISE / deviation) ** 2
    normal = terms @ terms.T + np.diag([0, 1e-9, weight])
    return np.linalg.solve(normal, terms @ values + [0, 0, weight * mean])


def _hanging(rise: np.ndarray, along: np.ndarray) -> np.ndarray:
    """The z of the catenary that starts as this polynomial does."""
    tilt, bend = np.arcsinh(rise[1]), 2 * rise[2] / np.hypot(1, rise[1]) or 1e-12
    half = (bend * along / 2).clip(-20, 20)
    return np.asarray(rise[0] + 2 * np.sinh(tilt + half) * np.sinh(half) / bend)
