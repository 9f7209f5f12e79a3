"""The area under the ROC curve of more rows than may be held, from counts in narrow bins.

The bins' edges are the decision values of a sample of the rows. Two rows in one bin count as tied,
which can change the area by half of a bin's share of the rows at most, and in practice by far less.
"""

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import divisor
from dimpipe.learners.scoring.logits import log_softmax

EDGES = 2**12


def decision_values(logits: Array, probabilistic: bool) -> Array:
    """From models x classes x rows: one value for each curve. Two classes have a single curve."""
    if logits.shape[1] == 2:
        logits = logits[:, 1:] - logits[:, :1]
    elif probabilistic:
        logits = log_softmax(logits)
    return logits.astype(np.float32)  # so that rounding does not rank equal rows


def binned_counts(values: Array, edges: Array, true: Array, weights: Array | None) -> Array:
    """Of sorted edges for each curve: models x curves x bins x (negatives, positives)."""
    models, curves, bins = *values.shape[:2], edges.shape[2] + 1
    counts = np.empty((models, curves, 2 * bins))
    for model, curve in np.ndindex(models, curves):
        places = edges[model, curve].searchsorted(values[model, curve])
        positive = true == (curve if curves > 1 else 1)
        counts[model, curve] = np.bincount(2 * places + positive, weights, 2 * bins)
    return counts.reshape(models, curves, bins, 2)


def binned_areas(counts: Array) -> Array:
    """As `roc_auc`: the mean over the classes that were tested, or 0.5 if only one was."""
    negatives, positives = counts[..., 0], counts[..., 1]
    pairs = negatives.sum(axis=-1) * positives.sum(axis=-1)
    ordered = (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1)
    curves = np.count_nonzero(pairs, axis=-1)
    return np.where(curves, (ordered / divisor(pairs)).sum(axis=-1) / divisor(curves), 0.5)
