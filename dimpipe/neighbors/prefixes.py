"""Exact neighbours by each prefix of the columns: the first column, the first two, and so on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.passes import map_tasks
from dimpipe.neighbors.search import build_index, kneighbors, search_bytes

# NumPy takes this many differences in the time that loading Numba would take.
_MAX_NUMPY_DIFFERENCES = 20_000_000
# For each column, BLAS is about this many times as quick as a `BlockIndex` at its worst.
_BLAS_ADVANTAGE = 4
_BLOCK_ROWS = 64
# This many queries visit each block together, while it is in the processor's cache.
_BATCH = 64
_QUERIES_PER_TASK = 4 * _BATCH
# Rows are sorted into blocks by this many columns: the leading ones decide most of a distance.
_SORTING_COLUMNS = 8

Predict = Callable[[Array], Array]
"""Reduces the last axis of an array of neighbours' row numbers, as a vote does."""


@dataclass(frozen=True, eq=False)
class PrefixSearch:
    """A search at several increasing `sizes`. It knows its memory before the rows are loaded."""

    n_train: int
    n_test: int
    sizes: Array
    n_neighbors: int

    @property
    def _compiled(self) -> bool:
        """Whether it is large enough for compiled loops."""
        return self.n_train * self.n_test * int(self.sizes[-1]) > _MAX_NUMPY_DIFFERENCES

    @property
    def _by_blocks(self) -> bool:
        """Whether one search of a `BlockIndex` beats a separate search at each size."""
        return self._compiled and bool(self.sizes.sum() >= _BLAS_ADVANTAGE * self.sizes[-1])

    def working_bytes(self) -> int:
        """Its memory, with Numba's, besides the columns."""
        width = int(self.sizes[-1])
        query_bytes = 32 * len(self.sizes) * self.n_neighbors
        if not self._compiled:
            return self.n_test * (48 * self.n_train + query_bytes)
        copy = 8 * self.n_train * (width + 24)
        if self._by_blocks:
            return NUMBA_BYTES + copy + capacity().threads * _BATCH * query_bytes
        search = search_bytes(self.n_train, width, self.n_neighbors, self.n_test)
        return copy + search + self.n_test * query_bytes

    def run(self, train: Array, test: Array, predict: Predict) -> Array:
        """Queries x sizes of predictions. `train` and `test` are columns x rows.

        Tasks call `predict`, so that the neighbours at every size are never all held.
        """
        if not self._compiled:
            return predict(_search_by_numpy(train, test, self.sizes, self.n_neighbors))
        if not self._by_blocks:
            searches = (
                kneighbors(build_index(train[:size].T), self.n_neighbors, test[:size].T)
                for size in self.sizes
            )
            return np.column_stack([predict(found.rows) for found in searches])
        order = _spatial_order(test)
        shared = self, BlockIndex.of(train), test, predict
        label = f"finding neighbours at {len(self.sizes):,} sizes"
        parts = map_tasks(_predict_queries, shared, _split(order, _QUERIES_PER_TASK), label=label)
        return np.concatenate(parts)[np.argsort(order)]


@dataclass(frozen=True, eq=False)
class BlockIndex:
    """Rows in blocks that lie close together, so that a few columns can rule out a whole block."""

    blocks: Array
    """Blocks x columns x rows, padded with infinity."""
    block_rows: Array
    """Blocks x rows: the number of each row."""
    centers: Array

    @classmethod
    def of(cls, columns: Array) -> Self:
        width, n_rows = columns.shape
        n_blocks = math.ceil(n_rows / _BLOCK_ROWS)
        block_rows = np.resize(_spatial_order(columns), (n_blocks, _BLOCK_ROWS))
        blocks = np.empty((n_blocks, width, _BLOCK_ROWS))
        for column, values in enumerate(columns):
            blocks[:, column] = values[block_rows]
        centers = blocks[:, :_SORTING_COLUMNS].mean(axis=2)
        blocks[-1, :, n_rows - (n_blocks - 1) * _BLOCK_ROWS :] = np.inf
        return cls(blocks, block_rows, centers)

    def search(self, queries: Array, sizes: Array, n_neighbors: int) -> Array:
        """Queries x sizes x neighbours. It is quickest if the queries lie close together."""
        from dimpipe.neighbors.loops import search_blocks_by_prefix

        offsets = self.centers - queries[:, :_SORTING_COLUMNS].mean(axis=0)
        nearest_first = np.argsort(np.einsum("ij,ij->i", offsets, offsets))
        return search_blocks_by_prefix(
            self.blocks, self.block_rows, nearest_first, queries, sizes, n_neighbors
        )


def _predict_queries(
    shared: tuple[PrefixSearch, BlockIndex, Array, Predict], queries: Array
) -> Array:
    search, index, test, predict = shared
    batches = (np.ascontiguousarray(test.T[batch]) for batch in _split(queries, _BATCH))
    found = (index.search(batch, search.sizes, search.n_neighbors) for batch in batches)
    return np.concatenate([predict(neighbors) for neighbors in found])


def _split(values: Array, length: int) -> list[Array]:
    return np.split(values, range(length, len(values), length))


def _spatial_order(columns: Array) -> Array:
    """The rows in the order of a k-d tree's leaves, in which consecutive rows lie close."""
    from scipy.spatial import KDTree

    return KDTree(columns[:_SORTING_COLUMNS].T, leafsize=8, compact_nodes=False).indices


def _search_by_numpy(train: Array, test: Array, sizes: Array, n_neighbors: int) -> Array:
    """Queries x sizes x neighbours, from the whole matrix of distances."""
    distances = np.zeros((test.shape[1], train.shape[1]))
    rows = np.empty((len(distances), len(sizes), n_neighbors), np.intp)
    for prefix, (start, stop) in enumerate(pairwise([0, *sizes])):
        for column in range(start, stop):
            distances += np.subtract.outer(test[column], train[column]) ** 2
        last = np.partition(distances, n_neighbors - 1, axis=1)[:, n_neighbors - 1, None]
        nearer = distances < last * (1 - TIE)
        tied = (distances <= last * (1 + TIE)) & ~nearer
        n_missing = n_neighbors - np.count_nonzero(nearer, axis=1, keepdims=True)
        taken = nearer | (tied & (np.cumsum(tied, axis=1) <= n_missing))
        rows[:, prefix] = np.nonzero(taken)[1].reshape(-1, n_neighbors)
    return rows
