"""Whether rows that are neighbours in an embedding were neighbours before (Venna and Kaski)."""

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.arrays.points import (
    about,
    central_point,
    products,
    squared_lengths,
    transposed,
    unit_rows,
)

N_NEIGHBORS = 5
BAND = 128
# Distances that differ by less than this share of the squares that they come from are tied.
ROUNDING = 1e-13


def trustworthiness(rows: Matrix, embedded: Array, weights: Array | None = None) -> float:
    """1 if no row has a false neighbour among its five nearest; about 0.5 by chance.

    Rows at one distance share the mean of their ranks. Weights make it a weighted mean over the
    rows, and change no row's neighbours.
    """
    return float(np.average(trustworthiness_of_rows(rows, embedded), weights=weights))


def trustworthiness_of_rows(rows: Matrix, embedded: Array) -> Array:
    size = len(embedded)
    count = min(N_NEIGHBORS, (size - 1) // 2)
    before, after = (Distances(values) for values in (rows, embedded))
    excess = np.zeros(size)
    for top in range(0, size, BAND):
        neighbors = np.argpartition(after.band(top), count - 1, axis=1)[:, :count]
        distances = before.band(top)
        for neighbor in neighbors.T:
            radius = np.take_along_axis(distances, neighbor[:, None], axis=1)
            slack = ROUNDING * (before.halves[top : top + BAND] + before.halves[neighbor])
            nearer = _row_counts(distances < radius - slack[:, None])
            no_further = _row_counts(distances <= radius + slack[:, None])
            ranks = (nearer + 1 + no_further) / 2
            excess[top : top + BAND] += np.maximum(ranks - count, 0)
    return 1 - 2 * excess / (count * (2 * size - 3 * count - 1))


def _row_counts(mask: Array) -> Array:
    """Several times quicker than `count_nonzero` along an axis."""
    return np.bitwise_count(np.packbits(mask, axis=1)).sum(axis=1, dtype=np.intp)


class Distances:
    def __init__(self, rows: Matrix, *, cosine: bool = False) -> None:
        self.rows = unit_rows(rows) if cosine else about(rows, central_point(rows))
        self.columns, self.halves = transposed(self.rows), squared_lengths(self.rows) / 2
        if cosine:  # so that a row of zeros is at right angles to all others
            self.halves[:] = 0.5

    def band(self, top: int) -> Array:
        """For some rows, values in the order of their distances to the others."""
        rows = self.rows[top : top + BAND]
        values = products(rows, self.columns, np.empty((rows.shape[0], len(self.halves))))
        np.subtract(self.halves, values, out=values)
        np.fill_diagonal(values[:, top:], np.inf)
        return values
