"""The scores that depend only on the order of the rows: `roc_auc` and `average_precision`.

Decisions are models x classes x rows. Of two classes, the second's lead may be given alone.
"""

import numpy as np

from dimpipe.arrays.core import Array

# Values that differ only in this many last bits tie, so that rounding does not rank equal rows.
_IGNORED_BITS = 13
_LARGEST = 1e300


def roc_auc(decisions: Array, true: Array, weights: Array | None = None) -> list[float]:
    """Each model's area under the ROC curve. For many classes, the mean of one against the rest."""
    if not np.ptp(true):
        return [0.5] * len(decisions)
    if decisions.shape[1] <= 2:
        positive = true == 1
        return [_area(_lead(one), positive, weights) for one in decisions]
    labels = np.unique(true)
    areas = ([_area(one[at], true == at, weights) for at in labels] for one in decisions)
    return [float(np.mean(each)) for each in areas]


def average_precision(
    decisions: Array, true: Array, label: int, weights: Array | None = None
) -> list[float]:
    """For one of two classes, the precision at each of its rows' values, averaged over them."""
    positive, sign = true == label, -1 if label else 1
    if not positive.any():
        return [0.0] * len(decisions)
    scores = []
    for one in decisions:
        ones, others = _totals_by_value(sign * _lead(one), positive, weights)
        precisions = np.cumsum(ones) / np.maximum(np.cumsum(ones + others), 1 / _LARGEST)
        scores.append(float(ones @ precisions / (ones.sum() or 1)))
    return scores


def _lead(decisions: Array) -> Array:
    return decisions[0] if len(decisions) == 1 else decisions[1] - decisions[0]


def _area(values: Array, positive: Array, weights: Array | None) -> float:
    """The chance that a positive row outranks a negative one, with ties counting half."""
    if weights is None:
        marks, rounded = _sorted(values, positive)
        if (rounded[1:] != rounded[:-1]).all():  # Mann and Whitney's sum of ranks
            ranks = np.flatnonzero(marks)
            below = int(ranks.sum()) - len(ranks) * (len(ranks) - 1) // 2
            return below / (len(ranks) * (len(marks) - len(ranks)))
    ones, others = _totals_by_value(values, positive, weights)
    return float(ones @ (np.cumsum(others) - others / 2) / (ones.sum() * others.sum()))


def _totals_by_value(values: Array, positive: Array, weights: Array | None) -> tuple[Array, Array]:
    """The weights of the positive and of the other rows at each distinct value, from the least."""
    if weights is not None:
        places = np.unique(_rounded(values).view(float), return_inverse=True)[1]
        return np.bincount(places, weights * positive), np.bincount(places, weights * ~positive)
    marks, rounded = _sorted(values, positive)
    starts = np.flatnonzero(np.append(True, rounded[1:] != rounded[:-1]))
    ones = np.add.reduceat(marks, starts, dtype=float)
    return ones, np.diff(starts, append=len(marks)) - ones


def _sorted(values: Array, positive: Array) -> tuple[Array, Array]:
    """Whether each row is positive, and its value's bits, in the order of the values.

    The mark rides in the value's last bit, since sorting is ten times quicker than `argsort`.
    """
    bits = _rounded(values)
    bits |= positive
    bits.view(float).sort()
    return (bits & 1).astype(bool), bits >> 1


def _rounded(values: Array) -> Array:
    """The bits of the values as float64, with the last few rounded away."""
    bits = (np.clip(values, -_LARGEST, _LARGEST, dtype=float) + 0.0).view(np.int64)  # no -0.0
    bits += 1 << (_IGNORED_BITS - 1)
    bits &= -1 << _IGNORED_BITS
    return bits
