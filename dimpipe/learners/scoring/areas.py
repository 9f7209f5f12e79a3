"""The area under the ROC curve of more rows than may be held, from counts in narrow bins.

The bins' edges are the decision values of a sample of the rows. Two rows in one bin count as tied,
which can change the area by half of a bin's share of the rows at most, and in practice by far less.
"""

from collections.abc import Iterator

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import divisor
from dimpipe.learners.scoring.logits import log_softmax
from dimpipe.stats.columns import StackedRows, gather_columns
from dimpipe.stats.sampling import rows_at

EDGES = 2**12
# The rows whose decision values are the edges lie in so many stretches.
_STRETCHES = 16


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
