"""Whether rows that are neighbours in an embedding were neighbours before (Venna and Kaski)."""

import numpy as np

from dimpipe.numerics.arrays import Array
from dimpipe.numerics.points import squared_lengths

_NEIGHBOURS = 5
_BAND = 128


def trustworthiness(rows: Array, embedded: Array) -> float:
    """1 if no row has a false neighbour among its five nearest; about 0.5 by chance."""
    size = len(rows)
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
    def __init__(self, rows: Array) -> None:
        self.rows = rows - rows.mean(axis=0, dtype=float)
        self.halves = squared_lengths(self.rows) / 2

    def band(self, top: int) -> Array:
        """For some rows, values in the order of their distances to the others."""
        values = self.halves - self.rows[top : top + _BAND] @ self.rows.T
        np.fill_diagonal(values[:, top:], np.inf)
        return values
