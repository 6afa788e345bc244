"""How tracked objects move, and which box continues which track.

As in AB3DMOT (Weng et al., 2020), each track has a Kalman filter of constant velocity. Boxes are
matched by likelihood and not by overlap, which a small or fast object loses between two scans. Each
pair is judged under two hypotheses: that the object went on as predicted, or that its velocity
jumped. Nothing depends on a class's name; what may be expected of an object follows from its size.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from pointmill.boxes import NO_TRACK, Boxes, wrap_angle

TRACK = np.dtype(
    [
        ("state", float, 4),  # x, y, vx and vy
        ("covariance", float, (4, 4)),
        ("box", float, 7),  # a row of `Boxes.values`, as of the last sighting
        ("stated", float, 2),  # the detector's last velocity; NaN if it gave none
        ("jitter", float),  # the variance of its detected centres, over the usual one
        ("miss", float, 2),  # of the last prediction, in sigmas
        ("score", float),
        ("unseen", float),  # seconds
        ("hits", int),
        ("votes", int),  # for its heading, over the opposite one
        ("kind", int),
        ("attribute", int),
        ("id", int),
    ]
)

_LONGEST = 5.0  # metres; a longer object is no faster than a car, and is located no worse
_STATED_ERROR, _STATED_DOUBT = (
    1.0,
    4.0,
)  # m/s: the usual error of a detector's velocity, and a gross one
_Z_ERROR, _SIZE_ERROR = 0.2, 0.1  # of a box's z in metres, and of its sides as a share
_WIDEST = 3.5  # metres; a vaguer prediction costs no more, or a long wait would end any track
_SETTLING = 0.12  # seconds
_MOST_SIGMAS = 3.5  # of a jump
# Costs are negative log likelihoods.
_JUMP_COST, _YOUTH_COST, _LOST_COST, _TURN_COST, _WEAK_COST = 4.0, 2.0, 4.0, 3.0, 4.0
_MOST_COST, _MOST_KNOWN_COST = 12.0, 8.0  # of a pair; the second once the velocity is known
_Z_SECONDS, _YAW_SECONDS, _SIZE_SCANS, _MOST_VOTES = 0.1, 0.1, 10, 5  # how long each is remembered
_FIRST_JITTER, _MOST_JITTER, _MOST_RATIO = 3, 16, 6
_EYE = np.eye(2)


@dataclass(frozen=True)
class Motion:
    """A model of motion in one frame. Speeds are standard deviations, in m/s."""

    is_world: bool  # if not, the frame is the sensor's, whose own motion is unknown
    agility: float  # the variance that a velocity gains in a second
    pace: float  # of a new object along its heading, for each metre of its length
    sway: float  # of a new object in any direction
    first_jump: float  # of a new object, which adds to twice its length

    def born(self, boxes: Boxes, known: np.ndarray) -> np.ndarray:
        """A new track for each box. `known` are the tracks that the same scan has continued."""
        tracks, values = np.zeros(len(boxes), TRACK), boxes.values
        tracks["box"], tracks["stated"], tracks["score"] = values, boxes.velocities, boxes.scores
        tracks["hits"], tracks["id"] = 1, NO_TRACK
        velocities = _or_zero(boxes.velocities)
        known = known.compress(known["hits"] > 2)
        tracks["jitter"] = (
            np.sort(known["jitter"])[len(known) // 2] if len(known) else _FIRST_JITTER
        )
        if len(known) and not self.is_world:
            # Most things stand still, so their usual motion is the sensor's, reversed.
            drifts = np.sort(known["state"][:, 2:] - _or_zero(known["stated"]), axis=0)
            velocities += drifts[len(drifts) // 2]
        tracks["state"][:, :2], tracks["state"][:, 2:] = values[:, :2], velocities
        paces = self.pace * _lengths(tracks)
        if self.is_world or len(known):  # or else the sensor's own speed is still unknown
            paces[~np.isnan(boxes.velocities[:, 0])] = 2 * _STATED_ERROR
        along = (paces * [np.cos(values[:, 6]), np.sin(values[:, 6])]).T
        covariance = tracks["covariance"]
        covariance[:, :2, :2] = _box_variances(tracks)[:, None, None] * _EYE
        covariance[:, 2:, 2:] = along[:, :, None] * along[:, None] + self.sway**2 * _EYE
        return tracks

    def predict(self, tracks: np.ndarray, seconds: float) -> None:
        step = _on_both_axes(1, seconds, 0, 1)
        noise = _on_both_axes(seconds**3 / 3, seconds**2 / 2, seconds**2 / 2, seconds)
        tracks["state"] = tracks["state"] @ step.T
        tracks["covariance"] = step @ tracks["covariance"] @ step.T + self.agility * noise
        tracks["unseen"] += seconds

    def match(
        self,
        tracks: np.ndarray,
        boxes: Boxes,
        kinds: np.ndarray,
        lost: np.ndarray,
        weak: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the tracks and the boxes that belong together, and which of them jumped.

        `lost` is the share of its time that each track has been missed for, and `weak` the share by
        which each box falls short of the usual score.
        """
        covariance, noise = tracks["covariance"], _box_variances(tracks)
        xx, xy, yy = covariance[:, 0, 0] + noise, covariance[:, 0, 1], covariance[:, 1, 1] + noise
        leaps = self._jump_variances(tracks) * tracks["unseen"] ** 2
        reach = _MOST_SIGMAS * np.sqrt(np.maximum(xx, yy) + np.abs(xy) + leaps)
        rows, columns = pairs_within(tracks["state"], reach, boxes.values)
        alike = tracks["kind"][rows] == kinds[columns]
        rows, columns = rows[alike], columns[alike]

        old, new, hits = tracks["box"][rows], boxes.values[columns], tracks["hits"][rows]
        dx, dy = (new[:, :2] - tracks["state"][rows, :2]).T
        added = leaps[rows] * [[0], [1]]  # a row for each hypothesis
        xx, xy, yy = xx[rows] + added, xy[rows], yy[rows] + added
        determinant = xx * yy - xy * xy
        distances = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant
        spreads = np.log(np.minimum(determinant, _WIDEST**4))
        steady, jumped = (distances + spreads) / 2 + [[0], [_JUMP_COST]]

        costs = np.minimum(steady, jumped) + _YOUTH_COST / hits + _LOST_COST * lost[rows]
        costs += _surprise((np.log(new[:, 3:6] / old[:, 3:6]) ** 2).sum(axis=1) / _SIZE_ERROR**2)
        costs += _surprise(((new[:, 2] - old[:, 2]) / _Z_ERROR) ** 2)
        elongation = np.minimum(np.abs(np.log(old[:, 3] / old[:, 4])), 1)  # a square has no heading
        costs += _TURN_COST * elongation * np.sin(new[:, 6] - old[:, 6]) ** 2
        if not np.isnan(boxes.velocities).all():
            changes = _or_zero(boxes.velocities[columns] - tracks["stated"][rows])
            costs += _surprise((changes**2).sum(axis=1) / _STATED_DOUBT**2)
        costs += _WEAK_COST * weak[columns]
        costs[(costs > _MOST_KNOWN_COST) & (hits > 1)] = np.inf
        pairs = _assigned(rows, columns, costs)
        # What was assumed of a new object helps to find it, but must not hold its velocity back.
        has_jumped = jumped - _JUMP_COST * _are_new(tracks)[rows] < steady
        return rows[pairs], columns[pairs], has_jumped[pairs]

    def correct(self, tracks: np.ndarray, boxes: Boxes, jumped: np.ndarray) -> None:
        """Update each track with the box in its row."""
        values, own, unseen = boxes.values, tracks["box"], tracks["unseen"]
        errors = values[:, :2] - tracks["state"][:, :2]
        if jumped.any():
            effect = _EYE[[0, 1, 0, 1]] * unseen[:, None, None] ** [[1], [1], [0], [0]]
            variances = (jumped * self._jump_variances(tracks))[:, None, None]
            tracks["covariance"] += variances * effect @ effect.mT
        _learn_jitter(tracks, errors)
        _observe(tracks, slice(0, 2), errors, _box_variances(tracks))
        if self.is_world and not (unknown := np.isnan(boxes.velocities[:, 0])).all():
            errors = _or_zero(boxes.velocities - tracks["state"][:, 2:])
            # A velocity that the positions contradict counts for little.
            doubt = _STATED_ERROR**2 + (errors**2).sum(axis=1) ** 2 / _STATED_DOUBT**2
            _observe(tracks, slice(2, 4), errors, np.where(unknown, 1e12, doubt))

        tracks["hits"] += 1
        own[:, :2] = tracks["state"][:, :2]
        own[:, 2] += (values[:, 2] - own[:, 2]) * _weights(tracks, _Z_SECONDS)
        sides = values[:, 3:6] - own[:, 3:6]
        own[:, 3:6] += sides / np.minimum(tracks["hits"], _SIZE_SCANS)[:, None]
        turns = values[:, 6] - own[:, 6]
        votes = np.minimum(tracks["votes"] + np.where(np.cos(turns) < 0, -1, 1), _MOST_VOTES)
        turns = wrap_angle(turns, np.pi) * _weights(tracks, _YAW_SECONDS) + np.pi * (votes < -1)
        own[:, 6] = wrap_angle(own[:, 6] + turns)
        tracks["votes"], tracks["unseen"] = np.where(votes < -1, 0, votes), 0
        tracks["score"], tracks["stated"] = boxes.scores, boxes.velocities

    def _jump_variances(self, tracks: np.ndarray) -> np.ndarray:
        lengths = _lengths(tracks)
        first = self.first_jump**2 + 4 * lengths**2
        return np.where(_are_new(tracks), first, (1 + lengths / 2) ** 2)


IN_WORLD = Motion(is_world=True, agility=2.0, pace=3.0, sway=1.5, first_jump=3.0)
FROM_SENSOR = Motion(is_world=False, agility=4.0, pace=4.5, sway=2.0, first_jump=8.0)


def _are_new(tracks: np.ndarray) -> np.ndarray:
    """Whether each track has been seen too briefly for its velocity to be known."""
    return (tracks["hits"] == 1) | ((tracks["hits"] - 1) * tracks["unseen"] < _SETTLING)


def _lengths(tracks: np.ndarray) -> np.ndarray:
    return np.minimum(tracks["box"][:, 3], _LONGEST)


def _box_variances(tracks: np.ndarray) -> np.ndarray:
    """The variance of a detected centre along x or y."""
    return tracks["jitter"] * (0.08 + 0.02 * _lengths(tracks)) ** 2


def _learn_jitter(tracks: np.ndarray, errors: np.ndarray) -> None:
    """Learn how noisy each track's boxes are, from how much its errors change between scans.

    The errors themselves would not do, since those of a manoeuvre are large too, but steady.
    """
    variances = tracks["covariance"].diagonal(0, 1, 2)[:, :2] + _box_variances(tracks)[:, None]
    misses = errors / np.sqrt(variances)
    ratios = np.minimum(((misses - tracks["miss"]) ** 2).sum(axis=1) / 4, _MOST_RATIO)
    jitters = tracks["jitter"] * (1 + (ratios - 1) / np.minimum(tracks["hits"] + 1, _SIZE_SCANS))
    tracks["jitter"], tracks["miss"] = np.minimum(np.maximum(jitters, 1), _MOST_JITTER), misses


def _weights(tracks: np.ndarray, memory: float) -> np.ndarray:
    """The weight of a new value in a mean that forgets within `memory` seconds."""
    return np.maximum(tracks["unseen"] / (tracks["unseen"] + memory), 1 / tracks["hits"])


def _surprise(squares: np.ndarray) -> np.ndarray:
    """The cost of squared errors in sigmas. Its tail is heavy, as a detector's is."""
    return 2 * np.log1p(squares / 4)


def _or_zero(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0, values)


def _on_both_axes(a: float, b: float, c: float, d: float) -> np.ndarray:
    """The 4 x 4 matrix of a state, from the 2 x 2 one of a position and its velocity."""
    return np.array([[a, 0, b, 0], [0, a, 0, b], [c, 0, d, 0], [0, c, 0, d]], float)


def _observe(tracks: np.ndarray, part: slice, errors: np.ndarray, variances: np.ndarray) -> None:
    """Kalman's update, for a measurement of two values of the state."""
    covariance = tracks["covariance"]
    spread = covariance[:, part, part] + variances[:, None, None] * _EYE
    gain = covariance[:, :, part] @ np.linalg.inv(spread)
    tracks["state"] += (gain @ errors[:, :, None])[:, :, 0]
    covariance -= gain @ covariance[:, part]


def pairs_within(
    centres: np.ndarray, reach: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each centre and each point in its reach, without a matrix of all pairs."""
    order = points[:, 0].argsort()
    starts, ends = points[order, 0].searchsorted(centres[:, 0] + reach * [[-1], [1]])
    rows = np.arange(len(centres)).repeat(counts := ends - starts)
    columns = order[np.arange(len(rows)) + (ends - counts.cumsum())[rows]]
    dx, dy = points[columns, 0] - centres[rows, 0], points[columns, 1] - centres[rows, 1]
    near = dx * dx + dy * dy <= reach[rows] ** 2
    return rows[near], columns[near]


def _assigned(rows: np.ndarray, columns: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """The pairs of the cheapest matching, in which leaving a pair out costs `_MOST_COST`."""
    pairs = np.flatnonzero(costs < _MOST_COST)
    rows, columns = rows[pairs], columns[pairs]
    alone = (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)
    if alone.all():
        return pairs
    rivals, (rows, columns) = pairs[~alone], (_ranks(own[~alone]) for own in (rows, columns))
    gains = np.zeros((rows.max() + 1, columns.max() + 1))
    gains[rows, columns] = _MOST_COST - costs[rivals]
    partners = np.full(len(gains), -1)
    winners, partners[winners] = linear_sum_assignment(gains, maximize=True)
    return np.concatenate([pairs[alone], rivals[partners[rows] == columns]])


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """The numbers, renumbered from 0 without gaps."""
    return (np.bincount(numbers) > 0).cumsum()[numbers] - 1
