"""The times of a bag's scans, from stamps that a driver may have got wrong."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from pointmill.formats.drives.ros.messages import SECOND

_LEAST_STEP = 1000  # nanoseconds, which seconds since 1970 in a float can still tell apart
_MOST_SLIP = SECOND // 4  # between the two clocks, across stamps that are replaced


@dataclass(frozen=True, eq=False)
class Times:
    """Strictly rising times, in nanoseconds."""

    values: np.ndarray
    mended: int  # how many stamps were zero, repeated or out of order
    are_recorded: bool  # whether all are by the recorder's clock, rather than the sensor's


def scan_times(stamps: np.ndarray, recorded: np.ndarray) -> Times:
    """Keep the stamps that are in order, and place the other scans by when they were recorded.

    If most stamps are faulty, or the sensor's clock was set back, all times are the recorder's.
    """
    is_set = are_set(stamps) | (stamps == recorded)
    good = np.flatnonzero(is_set)[_longest_rising(stamps[is_set].tolist())]
    mended, lead = len(stamps) - len(good), (stamps - recorded)[good]
    if not mended:
        return Times(_rising(stamps), 0, False)
    if mended >= len(good) or (np.abs(np.diff(lead))[np.diff(good) > 1] > _MOST_SLIP).any():
        return Times(_rising(recorded), mended, True)
    slip = np.interp(np.arange(len(stamps)), good, lead - lead[0]).astype(np.int64)
    values = (recorded + lead[0] + slip).clip(0)
    values[good] = stamps[good]
    return Times(_rising(values), mended, False)


def are_set(stamps: np.ndarray) -> np.ndarray:
    """Which stamps were set. Zero is a true time only for a clock that starts there."""
    starts_at_zero = ((stamps > 0) & (stamps <= SECOND)).any()
    return np.asarray(stamps >= 0 if starts_at_zero else stamps > 0)


def _rising(times: np.ndarray) -> np.ndarray:
    steps = np.arange(len(times)) * _LEAST_STEP
    return np.asarray(np.maximum.accumulate(times - steps) + steps)


def _longest_rising(values: list[int]) -> list[int]:
    """The indices of a longest strictly rising subsequence. Of equal values, it has the first."""
    ends: list[int] = []  # for each length, the index of the least value that ends such a run
    before = []
    for index, value in enumerate(values):
        length = bisect_left(ends, value, key=values.__getitem__)
        before.append(ends[length - 1] if length else -1)
        if length == len(ends) or value < values[ends[length]]:
            ends[length : length + 1] = [index]
    run = ends[-1:]
    while run and before[run[-1]] >= 0:
        run.append(before[run[-1]])
    return run[::-1]
