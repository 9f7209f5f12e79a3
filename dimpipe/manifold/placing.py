"""Places any row in a fitted embedding, from its neighbours among the fitted points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array, DType, Matrix
from dimpipe.arrays.ranges import check_not_too_large
from dimpipe.data.block import Block
from dimpipe.manifold.connectivity import COINCIDENT
from dimpipe.neighbors.exact import Neighbours
from dimpipe.neighbors.search import Index
from dimpipe.stats.landmarks import rows_like_points

PLACED_AT_ONCE = 1024

Formula = Callable[[Matrix, Matrix, Neighbours], Array]
"""From new rows, the fitted points and the rows' neighbours among them, to the rows' places."""


@dataclass(frozen=True, eq=False)
class Placing:
    """A row that coincides with a fitted point gets that point's place."""

    index: Index
    count: int
    places: Array
    formula: Formula
    dtype: DType

    def __call__(self, block: Block) -> Array:
        points = self.index.reference
        sparse = not isinstance(points, np.ndarray)
        return self.place(rows_like_points(block, sparse, points.dtype), block.source_rows)

    def place(self, rows: Matrix, source_rows: Array | range) -> Array:
        """For rows in the form of the points. `source_rows` name them in an error."""
        points, sparse = self.index.reference, not isinstance(rows, np.ndarray)
        out = np.empty((rows.shape[0], self.places.shape[1]), self.dtype)
        for top in range(0, len(out), PLACED_AT_ONCE):
            span = slice(top, top + PLACED_AT_ONCE)
            band = rows[span] if sparse else np.ascontiguousarray(rows[span])
            near = self.index.search(band, self.count)
            check_not_too_large(near.distances[:, -1], partial(_values_in_row, source_rows[span]))
            out[span] = self.places[near.rows[:, 0]]
            new = np.flatnonzero(near.distances[:, 0] > COINCIDENT * near.distances[:, -1])
            if len(new):
                theirs = Neighbours(near.rows[new], near.distances[new])
                out[top + new] = self.formula(band[new], points, theirs)
        return out


def _values_in_row(source_rows: Array | range, position: int) -> str:
    return f"row {source_rows[position]:,}: its values"


def weighted_mean(weights: Array, places: Array, neighbours: Neighbours) -> Array:
    """Each row's neighbours' places, combined with weights that sum to 1."""
    return np.einsum("ij,ijk->ik", weights, places[neighbours.rows])
