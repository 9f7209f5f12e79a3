"""The scores that depend only on the order of the rows: `roc_auc` and `average_precision`.

Decisions are models x classes x rows. Of two classes, the second's lead may be given alone.

Of more rows than may be held, an area comes from counts in narrow bins, whose edges are the
decision values of a sample. Two rows in one bin count as tied, which can change the area by half of
a bin's share of the rows at most, and in practice by far less.
"""

from collections.abc import Iterator

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import divisor
from dimpipe.learners.scoring.logits import log_softmax
from dimpipe.stats.columns import StackedRows, gather_columns
from dimpipe.stats.sampling import rows_at

# Values that differ only in this many last bits tie, so that rounding does not rank equal rows.
_IGNORED_BITS = 13
_LARGEST = 1e300
EDGES = 2**12
# The rows whose decision values are the edges lie in so many stretches.
_STRETCHES = 16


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


def spread_sample(rows: StackedRows) -> Array:
    """`EDGES` rows of the last part, in a few stretches so that most chunks stay unread."""
    tested, length = rows.parts[-1], EDGES // _STRETCHES
    starts = np.linspace(0, max(tested.shape[0] - length, 0), _STRETCHES).astype(np.intp)
    positions = np.unique(starts[:, None] + np.arange(min(length, tested.shape[0])))
    return gather_columns(StackedRows((rows_at(tested, positions),))).T


def decision_values(logits: Array, probabilistic: bool) -> Array:
    """From models x classes x rows: one value for each curve. Two classes have a single curve."""
    if logits.shape[1] == 2:
        logits = logits[:, 1:] - logits[:, :1]
    elif probabilistic:
        logits = log_softmax(logits)
    return logits.astype(np.float32)  # so that rounding does not rank equal rows


def binned_cells(values: Array, edges: Array, true: Array) -> Iterator[Array]:
    """For each of one model's curves: twice each row's bin, plus 1 if the row is positive."""
    for curve, (own, cuts) in enumerate(zip(values, edges, strict=True)):
        yield 2 * cuts.searchsorted(own) + (true == (curve if len(values) > 1 else 1))


def binned_counts(values: Array, edges: Array, true: Array, weights: Array | None) -> Array:
    """Of sorted edges for each curve: models x curves x bins x (negatives, positives)."""
    counts = [
        np.bincount(cells, weights, 2 * edges.shape[2] + 2)
        for model in zip(values, edges, strict=True)
        for cells in binned_cells(*model, true)
    ]
    return np.reshape(counts, (*values.shape[:2], -1, 2)).astype(float)


def binned_areas(counts: Array) -> Array:
    """As `roc_auc`: the mean over the classes that were tested, or 0.5 if only one was."""
    negatives, positives = counts[..., 0], counts[..., 1]
    pairs = negatives.sum(axis=-1) * positives.sum(axis=-1)
    ordered = (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1)
    curves = np.count_nonzero(pairs, axis=-1)
    return np.where(curves, (ordered / divisor(pairs)).sum(axis=-1) / divisor(curves), 0.5)
