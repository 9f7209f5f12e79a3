"""The interface of an index, and the exact indexes of dense and of sparse rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, Matrix, roundoff, row_range
from dimpipe.arrays.points import about, central_point, products, squared_lengths, transposed
from dimpipe.neighbors.tree import ProjectedTree

# A tile of products is 4 MB: it is still in the processor's cache when it is scanned.
TILE_QUERIES, TILE_ROWS = 512, 2048
# The same cache holds this many float64 distances between sparse rows.
_SPARSE_TILE_CELLS = 2**17
# Added to each squared norm, so that the error bounds hold when float32 products underflow.
_MIN_NORM = 1e-25
# Rows are scaled to this range, so that beside a remote one the others' products do not underflow.
_RANGE = 2.0**40
# Centring and scaling float32 rows would hardly tighten the error bounds if a typical one has at
# least this squared norm, and their centre makes up at most this share of it.
_MIN_RAW_NORM, _MAX_RAW_CENTER_SHARE = 1e-12, 0.7


@dataclass(frozen=True)
class Neighbors:
    """Queries x neighbours: row numbers in the reference and their distances, nearest first."""

    rows: Array
    distances: Array


class Index:
    """Reference rows, prepared for searching."""

    reference: Matrix
    recall: float | None = None
    """The measured share of true neighbours that an approximate index finds; None if exact."""

    def search(self, queries: Matrix, n_neighbors: int, exclude: Array | None = None) -> Neighbors:
        """The nearest reference rows to each query, found in the calling thread.

        `exclude` gives for each query a row to pass over, such as the query itself, or -1.
        """
        if exclude is None:
            exclude = np.full(queries.shape[0], -1)
        assert 0 < n_neighbors <= self.reference.shape[0] - (exclude >= 0).any()
        return self._search(queries, n_neighbors, exclude)

    def _search(self, queries: Matrix, n_neighbors: int, exclude: Array) -> Neighbors:
        raise NotImplementedError

    def exact(self) -> "Index":
        """An index of the same rows that misses no neighbour."""
        return self

    def search_order(self) -> Array:
        """The reference rows, in an order in which it is quick to search for them."""
        return np.arange(self.reference.shape[0])

    def _empty_heaps(self, n_queries: int, n_neighbors: int) -> tuple[Array, Array]:
        """Squared distances and rows for `loops.push`, which any real row displaces."""
        shape = n_queries, n_neighbors
        return np.full(shape, np.inf), np.full(shape, self.reference.shape[0])


@dataclass(frozen=True, eq=False)
class DenseIndex(Index):
    """An exact index of dense rows.

    Brute force in float32, by BLAS, rules out nearly every row; or a k-d tree does, if the rows
    spread along few axes. The rest are measured in float64, so the answer does not depend on the
    method, the tiles or the threads.
    """

    reference: Array
    center: Array
    scale: float
    rounded: Array
    """`(reference - center) / scale` in float32."""
    norms: Array
    """The squared norms of `rounded`."""
    tree: ProjectedTree | None

    @classmethod
    def of(cls, reference: Array, *, try_tree: bool = True) -> Self:
        reference = _as_floats(reference)
        center = central_point(reference)
        if reference.dtype == FLOAT32 and _is_well_scaled(norms := _norms(reference), center):
            center, scale, rounded = np.zeros_like(center), 1.0, reference
        else:
            ranges = reference.max(axis=0).astype(float) - reference.min(axis=0)
            scale = float(ranges.max()) / _RANGE or 1.0
            rounded = _rounded(reference, center, scale)
            norms = _norms(rounded)
        tree = ProjectedTree.if_quicker(reference, center, rounded) if try_tree else None
        return cls(reference, center, scale, rounded, norms, tree)

    def round(self, queries: Array) -> Array:
        """The queries in float32, centred and scaled like `rounded`."""
        return _rounded(queries, self.center, self.scale)

    @property
    def error(self) -> float:
        """A bound on a float32 squared distance's error, as a share of the two squared norms."""
        return 2 * (self.reference.shape[1] + 8) * roundoff(FLOAT32)

    def lower_norms(self) -> Array:
        """Norms so reduced that `norms[i] + norms[j] - 2 * product` is a lower bound."""
        return self.norms * (1 - self.error) - 2 * _MIN_NORM

    def _search(self, queries: Array, n_neighbors: int, exclude: Array) -> Neighbors:
        if self.tree is None or not len(queries):
            return self._brute_force(queries, n_neighbors, exclude)
        candidates, radius = self.tree.candidates(queries, n_neighbors)
        return self.rerank(candidates, radius, queries, n_neighbors, exclude)

    def rerank(
        self,
        candidates: Array,
        radius: Array | float,
        queries: Array,
        n_neighbors: int,
        exclude: Array,
    ) -> Neighbors:
        """The nearest of each query's candidates, which include every row within its `radius`.

        A query with too few candidates inside that radius is searched again by brute force.
        """
        from dimpipe.neighbors.loops import push_candidates

        squares, rows = self._empty_heaps(len(queries), n_neighbors)
        push_candidates(candidates, _as_floats(queries), self.reference, exclude, squares, rows)
        distances = np.sqrt(squares, out=squares)
        unproven = np.flatnonzero(~(distances[:, -1] < radius))
        if len(unproven):
            found = self._brute_force(queries[unproven], n_neighbors, exclude[unproven])
            rows[unproven], distances[unproven] = found.rows, found.distances
        return Neighbors(rows, distances)

    def _brute_force(self, queries: Array, n_neighbors: int, exclude: Array) -> Neighbors:
        from dimpipe.neighbors.loops import push_tile

        n_rows = len(self.reference)
        squares, rows = self._empty_heaps(len(queries), n_neighbors)
        buffer = np.empty(min(len(queries), TILE_QUERIES) * min(n_rows, TILE_ROWS), FLOAT32)
        for top in range(0, len(queries), TILE_QUERIES):
            span = slice(top, top + TILE_QUERIES)
            batch = _as_floats(queries[span])
            as_they_are = self.rounded is self.reference and batch.dtype == FLOAT32
            rounded = batch if as_they_are else self.round(batch)
            norms = _norms(rounded)
            heaps = np.full((len(batch), n_neighbors), np.inf), squares[span], rows[span]
            for first in range(0, n_rows, TILE_ROWS):
                others = self.rounded[first : first + TILE_ROWS]
                tile = buffer[: len(batch) * len(others)].reshape(len(batch), -1)
                np.matmul(rounded, others.T, out=tile)
                estimates = tile, norms, self.norms[first : first + TILE_ROWS], self.error
                push_tile(*estimates, first, batch, self.reference, exclude[span], *heaps)
        return Neighbors(rows, np.sqrt(squares, out=squares))


@dataclass(frozen=True, eq=False)
class SparseIndex(Index):
    """An exact index of CSR rows, by brute force in float64.

    Rows are shifted by a central point first, so that a large mean does not cancel digits.
    """

    reference: Matrix
    origin: Array
    columns: Matrix
    """The transpose of the shifted rows, times -2."""
    norms: Array

    @classmethod
    def of(cls, reference: Matrix) -> Self:
        origin = central_point(reference)
        shifted = about(reference, origin)
        return cls(reference, origin, -2 * transposed(shifted), squared_lengths(shifted))

    def _search(self, queries: Matrix, n_neighbors: int, exclude: Array) -> Neighbors:
        from dimpipe.neighbors.loops import push_distances

        n_queries, n_rows = queries.shape[0], len(self.norms)
        squares, rows = self._empty_heaps(n_queries, n_neighbors)
        shifted = about(queries, self.origin)
        norms = squared_lengths(shifted)
        buffer = np.empty((max(_SPARSE_TILE_CELLS // n_rows, 1), n_rows))
        for top in range(0, n_queries, len(buffer)):
            span = slice(top, min(top + len(buffer), n_queries))
            batch = row_range(shifted, top, span.stop)
            tile = products(batch, self.columns, buffer[: span.stop - top])
            tile += self.norms
            tile += norms[span, None]
            push_distances(tile, exclude[span], squares[span], rows[span])
        return Neighbors(rows, np.sqrt(squares, out=squares))


def _as_floats(values: Array) -> Array:
    return np.ascontiguousarray(values, FLOAT32 if values.dtype == FLOAT32 else float)


def _rounded(values: Array, center: Array, scale: float) -> Array:
    rounded = np.empty(values.shape, FLOAT32)
    for top in range(0, len(values), TILE_QUERIES):
        span = slice(top, top + TILE_QUERIES)
        rounded[span] = (values[span] - center) / scale
    return rounded


def _norms(rounded: Array) -> Array:
    return squared_lengths(rounded, FLOAT64) + _MIN_NORM


def _is_well_scaled(norms: Array, center: Array) -> bool:
    """Whether rows of these squared norms can be multiplied as they are, which spares a copy."""
    least = max(_MIN_RAW_NORM, center @ center / _MAX_RAW_CENTER_SHARE)
    return bool(np.mean(norms > least) > 0.5 and norms.max() < _RANGE**2)
