"""Local quadratic regression on one variable (Cleveland and Grosse, 1991), as netlib's loess.

The points are halved until each cell holds few. The regression is solved only at the cells' ends,
and cubics with those values and slopes join them.
"""

import numpy as np

from dimpipe.arrays.core import Array

# A cell holds at most this share of the points of one regression.
_CELL = 0.2
# The outer cells reach this share of the range beyond the points.
_MARGIN = 0.005


def loess(x: Array, y: Array, span: float) -> Array:
    """The fitted value at each x. `span` is the share of the points in each regression."""
    from scipy.interpolate import CubicHermiteSpline

    ordered = np.sort(x)
    if not (margin := _MARGIN * np.ptp(x)):
        return np.full(len(x), y.mean())
    cuts = _cuts(ordered, 0, len(x), max(int(len(x) * span * _CELL), 1))
    ends = np.unique([ordered[0] - margin, *cuts, ordered[-1] + margin])
    nearest = min(max(int(len(x) * span + 1e-5), 4), len(x))
    values, slopes = np.transpose([_value_and_slope(x - end, y, nearest) for end in ends])
    return np.asarray(CubicHermiteSpline(ends, values, slopes)(x))


def _cuts(ordered: Array, start: int, stop: int, most: int) -> list[float]:
    """Where to cut these points: at the middle, or as near to it as leaves ties together."""
    steps = start + 1 + np.flatnonzero(np.diff(ordered[start:stop]))
    if stop - start <= most or not len(steps):
        return []
    at = steps[np.argmin(np.abs(steps - (start + stop + 1) // 2 - 0.25))]
    return [*_cuts(ordered, start, at, most), ordered[at - 1], *_cuts(ordered, at, stop, most)]


def _value_and_slope(gaps: Array, y: Array, nearest: int) -> tuple[float, float]:
    """Of a parabola at a gap of 0, fitted to the nearest points under tricube weights."""
    distances = np.abs(gaps)
    reach = np.partition(distances, nearest - 1)[nearest - 1]
    if not (near := distances < reach).any():  # they all tie
        return y[distances == reach].mean(), 0.0
    units = gaps[near] / reach
    roots = (1 - np.abs(units) ** 3) ** 1.5
    # Few distinct points determine only a line, or a constant.
    powers = np.vander(units, min(len(np.unique(units)), 3), increasing=True)
    terms = np.append(np.linalg.lstsq(powers * roots[:, None], y[near] * roots)[0], 0)
    return terms[0], terms[1] / reach
