"""Sums over rows that may have weights. Weights of None count every row once, and cost nothing.

Weights here are positive, and either whole, for repeated rows, or else have a mean near 1.
"""

from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Matrix, csr_view


def weights_at(weights: Array | None, rows: Any) -> Array | None:
    return None if weights is None else np.asarray(weights[rows])


def total_weight(weights: Array | None, rows: int) -> float:
    return rows if weights is None else float(weights.sum())


def weighted(values: Array, weights: Array | None) -> Array:
    """The values times their weights. The rows lie along the last axis."""
    return values if weights is None else values * weights


def root_weighted(rows: Matrix, weights: Array | None) -> Matrix:
    """Each row times the root of its weight, so that products of columns are weighted sums.

    Dense rows are overwritten.
    """
    if weights is None:
        return rows
    roots = np.sqrt(weights)
    if isinstance(rows, np.ndarray):
        return np.multiply(rows, roots.astype(rows.dtype)[:, None], out=rows)
    data = rows.data * entry_weights(rows, roots)
    return csr_view(data, rows.indices, rows.indptr, rows.shape[1])


def entry_weights(rows: Matrix, weights: Array | None) -> Array | None:
    """For each stored entry of CSR rows, its row's weight."""
    return None if weights is None else np.repeat(weights, np.diff(rows.indptr))


def weighted_variance(values: Array, weights: Array | None) -> Any:
    """The variance down the rows, with their total weight as its divisor."""
    if weights is None:
        return values.var(axis=0)
    return np.average((values - np.average(values, 0, weights)) ** 2, 0, weights)


def are_whole(weights: Array | None) -> bool:
    return weights is None or bool((weights == np.rint(weights)).all())


def effective_size(weights: Array | None, rows: int) -> float:
    """How many independent rows these are worth: their total if whole, or else Kish's size."""
    if weights is None or are_whole(weights):
        return total_weight(weights, rows)
    return float(weights.sum() ** 2 / (weights @ weights))


def divisor(counts: Any) -> Array:
    """The counts, with 1 for those that are 0. A weighted count may lie between the two."""
    return np.where(counts > 0, counts, 1)
