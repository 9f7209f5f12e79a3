"""The out-of-sample extension: embeds any row from its neighbours among the fitted points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix
from dimpipe.arrays.points import squared_lengths
from dimpipe.arrays.ranges import check_not_too_large
from dimpipe.data.block import Block
from dimpipe.manifold.graph import COINCIDENT
from dimpipe.neighbors import Index, Neighbors
from dimpipe.stats.landmarks import rows_like_points

BATCH_ROWS = 1024

Formula = Callable[[Matrix, Matrix, Neighbors], Array]
"""A method's embedding of new rows, given them, the fitted points, and their neighbours there."""


@dataclass(frozen=True, eq=False)
class Extension:
    """Embeds rows by a formula. A row that coincides with a fitted point gets its coordinates."""

    index: Index
    n_neighbors: int
    embedding: Array
    formula: Formula
    dtype: DType
    metric: str

    def __call__(self, block: Block) -> Array:
        points = self.index.reference
        sparse = not isinstance(points, np.ndarray)
        rows = rows_like_points(block, sparse, points.dtype)
        return self.embed(as_points(rows, self.metric), block.source_rows)

    def embed(self, rows: Matrix, source_rows: Array | range) -> Array:
        """Embed rows that are dense or CSR as the points are. `source_rows` is for errors."""
        points, sparse = self.index.reference, not isinstance(rows, np.ndarray)
        out = np.empty((rows.shape[0], self.embedding.shape[1]), self.dtype)
        for top in range(0, len(out), BATCH_ROWS):
            span = slice(top, top + BATCH_ROWS)
            band = rows[span] if sparse else np.ascontiguousarray(rows[span])
            neighbors = self.index.search(band, self.n_neighbors)
            check_not_too_large(
                neighbors.distances[:, -1], partial(_values_in_row, source_rows[span])
            )
            out[span] = self.embedding[neighbors.rows[:, 0]]
            new = np.flatnonzero(
                neighbors.distances[:, 0] > COINCIDENT * neighbors.distances[:, -1]
            )
            if len(new):
                of_new = Neighbors(neighbors.rows[new], neighbors.distances[new])
                out[top + new] = self.formula(band[new], points, of_new)
        return out


def as_points(rows: Matrix, metric: str) -> Matrix:
    """Rows whose Euclidean neighbours are their neighbours by the metric."""
    if metric != "cosine":
        return rows
    lengths = np.sqrt(squared_lengths(rows, FLOAT64))
    check_not_too_large(float(lengths.max(initial=0)), "some values")
    lengths[lengths == 0] = 1
    if isinstance(rows, np.ndarray):
        return np.divide(rows, lengths[:, None], out=np.empty(rows.shape, rows.dtype))
    values = (rows.data / np.repeat(lengths, np.diff(rows.indptr))).astype(rows.dtype)
    return csr_array((values, rows.indices, rows.indptr), shape=rows.shape)


def _values_in_row(source_rows: Array | range, position: int) -> str:
    return f"row {source_rows[position]:,}: its values"


def weighted_mean(weights: Array, embedding: Array, neighbors: Neighbors) -> Array:
    """Each row's neighbours' coordinates, combined with weights that sum to 1."""
    return np.einsum("ij,ijk->ik", weights, embedding[neighbors.rows])
