"""Exact nearest neighbours by each number of leading columns, in one search.

Of tied neighbours the lower row is taken, as in `neighbours`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE

GROUP = 64
"""Queries that visit the blocks together, while each is in the processor's cache."""

_BLOCK_ROWS = 64
# Rows are put in order by this many columns: the leading ones decide most of a distance.
_ORDERING_COLUMNS = 8


def spatial_order(columns: Array) -> Array:
    """Of rows given as columns x rows, so that those close in the order lie close together."""
    from scipy.spatial import KDTree

    return KDTree(columns[:_ORDERING_COLUMNS].T, leafsize=8, compact_nodes=False).indices


@dataclass(frozen=True, eq=False)
class GrowingIndex:
    blocks: Array
    numbers: Array
    centres: Array

    @classmethod
    def of(cls, columns: Array) -> Self:
        """From columns x rows."""
        width, height = columns.shape
        numbers = np.resize(spatial_order(columns), (-(-height // _BLOCK_ROWS), _BLOCK_ROWS))
        blocks = np.empty((len(numbers), width, _BLOCK_ROWS))
        for column, values in enumerate(columns):
            blocks[:, column] = values[numbers]
        centres = blocks[:, :_ORDERING_COLUMNS].mean(axis=2)
        blocks[-1, :, (height - 1) % _BLOCK_ROWS + 1 :] = np.inf
        return cls(blocks, numbers, centres)

    def search(self, queries: Array, sizes: Array, count: int) -> Array:
        """Queries x sizes x neighbours, for a group of queries that lie together, as rows."""
        from dimpipe.neighbors.by_prefix_loops import nearest_by_size

        offsets = self.centres - queries[:, :_ORDERING_COLUMNS].mean(axis=0)
        visits = np.argsort(np.einsum("ij,ij->i", offsets, offsets))
        return nearest_by_size(self.blocks, self.numbers, visits, queries, sizes, count)


def search_all_pairs(train: Array, test: Array, sizes: Array, count: int) -> Array:
    """The same from columns x rows, for so few that loading compiled loops would take longer."""
    distances = np.zeros((test.shape[1], train.shape[1]))
    rows = np.empty((len(distances), len(sizes), count), np.intp)
    for slot, (start, stop) in enumerate(zip([0, *sizes], sizes, strict=False)):
        for column in range(start, stop):
            distances += np.subtract.outer(test[column], train[column]) ** 2
        last = np.partition(distances, count - 1, axis=1)[:, count - 1, None]
        surely = distances < last * (1 - TIE)
        tied = (distances <= last * (1 + TIE)) & ~surely
        room = count - np.count_nonzero(surely, axis=1, keepdims=True)
        taken = surely | (tied & (np.cumsum(tied, axis=1) <= room))
        rows[:, slot] = np.nonzero(taken)[1].reshape(-1, count)
    return rows
