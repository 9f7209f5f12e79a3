"""Whether rows that are neighbours in an embedding were neighbours before (Venna and Kaski)."""

import numpy as np

from dimpipe.numerics.arrays import Array, Matrix
from dimpipe.numerics.points import about, central_point, products, squared_lengths, transposed

_NEIGHBOURS = 5
_BAND = 128


def trustworthiness(rows: Matrix, embedded: Array) -> float:
    """1 if no row has a false neighbour among its five nearest; about 0.5 by chance."""
    size = len(embedded)
    count = min(_NEIGHBOURS, (size - 1) // 2)
    before, after = (_Distances(values) for values in (rows, embedded))
    excess = 0
    for top in range(0, size, _BAND):
        near = np.argpartition(after.band(top), count - 1, axis=1)[:, :count]
        distances = before.band(top)
        for reach in np.take_along_axis(distances, near, axis=1).T:
            ranks = 1 + np.count_nonzero(distances < reach[:, None], axis=1)
            excess += int(np.maximum(ranks - count, 0).sum())
    return 1 - 2 * excess / (size * count * (2 * size - 3 * count - 1))


class _Distances:
    def __init__(self, rows: Matrix) -> None:
        dense = isinstance(rows, np.ndarray)
        self.rows = about(rows, rows.mean(axis=0, dtype=float) if dense else central_point(rows))
        self.columns, self.halves = transposed(self.rows), squared_lengths(self.rows) / 2

    def band(self, top: int) -> Array:
        """For some rows, values in the order of their distances to the others."""
        rows = self.rows[top : top + _BAND]
        values = products(rows, self.columns, np.empty((rows.shape[0], len(self.halves))))
        np.subtract(self.halves, values, out=values)
        np.fill_diagonal(values[:, top:], np.inf)
        return values
