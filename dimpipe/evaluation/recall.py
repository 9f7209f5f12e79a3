"""The share of a row's nearest neighbours that are still so after a reduction: recall at ten.

A row that ties with the tenth true neighbour counts as one, as in benchmarks of vector search.
"""

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.manifold.trustworthiness import BAND, ROUNDING, Distances

_N_NEIGHBORS = 10


class TrueNeighbors:
    """Each row's nearest among the others, found once for any number of reductions."""

    def __init__(self, rows: Array, *, cosine: bool) -> None:
        size, distances = len(rows), Distances(rows, cosine=cosine)
        self.cosine, self.count = cosine, min(_N_NEIGHBORS, (size - 1) // 2)
        # A bit for each pair of rows, since ties leave no bound on a row's neighbours.
        self._bits = np.empty((size, -(-size // 8)), np.uint8)
        for top in range(0, size, BAND):
            band = distances.band(top)
            last = np.argpartition(band, self.count - 1, axis=1)[:, [self.count - 1]]
            slack = ROUNDING * (distances.halves[top : top + BAND, None] + distances.halves[last])
            near = band <= np.take_along_axis(band, last, axis=1) + slack
            self._bits[top : top + BAND] = np.packbits(near, axis=1)

    def recall_of_rows(self, reduced: Array) -> Array:
        distances, recalls = Distances(reduced, cosine=self.cosine), np.empty(len(reduced))
        for top in range(0, len(reduced), BAND):
            found = np.argpartition(distances.band(top), self.count - 1, axis=1)[:, : self.count]
            near = np.unpackbits(self._bits[top : top + BAND], axis=1)
            recalls[top : top + BAND] = np.take_along_axis(near, found, axis=1).mean(axis=1)
        return recalls

    def chance_of_rows(self) -> Array:
        """The recall of neighbours that are drawn at random."""
        return np.bitwise_count(self._bits).sum(axis=1) / (len(self._bits) - 1)
