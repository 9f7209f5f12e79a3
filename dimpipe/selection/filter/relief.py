"""ReliefF and RReliefF. They hold the rows, so large data is sampled."""

import math
from itertools import pairwise
from typing import Annotated

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.points import as_dense
from dimpipe.engine.access import Access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import map_tasks
from dimpipe.learners.uses_target import LabelledData
from dimpipe.neighbors import build_index, search_bytes
from dimpipe.neighbors.search import Index
from dimpipe.params import Count, doc
from dimpipe.selection.filter.criterion import CodedData, Filter, Ranking
from dimpipe.stats.sampling import gather_rows

_QUERIES_PER_TASK = 256
# About the range of a Gaussian sample, in standard deviations.
_GAUSSIAN_RANGE = 6


class Relief(Filter, title="relief"):
    """How much more a column differs from near rows of other classes than of the row's own.

    ReliefF, or RReliefF for a numeric target (Robnik-Sikonja and Kononenko, 2003), with Euclidean
    neighbours on columns scaled to their ranges. It samples 10,000 rows unless `max_rows` is set.
    """

    default_max_rows = 10_000

    n_neighbors: Annotated[Count, doc("Neighbours in each class.")] = 10

    def needs_numbers(self, labelled: LabelledData) -> bool:
        return True

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        y = labelled.y[:]
        starts = range(0, len(y), _QUERIES_PER_TASK)
        x = as_dense(
            gather_rows(labelled.dataset, np.arange(len(y)), FLOAT64, label="loading rows")
        )
        x -= x.min(axis=0)
        ranges = x.max(axis=0)
        if isinstance(labelled, CodedData):
            # Spread over the whole range, levels would outweigh the numeric columns.
            ranges[labelled.is_category] = _GAUSSIAN_RANGE * x[:, labelled.is_category].std(axis=0)
        x /= np.where(ranges > 0, ranges, 1)
        if labelled.n_classes:
            # Sorted by class, so that each class's rows are a view.
            order = np.argsort(y, kind="stable")
            x, y = x[order], y[order]
            bounds = np.cumsum([0, *np.unique(y, return_counts=True)[1]]).tolist()
            indexes = {start: build_index(x[start:stop]) for start, stop in pairwise(bounds)}
            parts = map_tasks(_relieff, (x, y, indexes, self.n_neighbors), starts, label="relief")
            return Ranking(np.sum(parts, axis=0) / len(y))
        shared = x, (y - y.min()) / np.ptp(y), build_index(x), min(self.n_neighbors, len(y) - 1)
        parts = map_tasks(_rrelieff, shared, starts, label="relief")
        both_differ, column_differs, target_differs = np.sum(parts, axis=0)
        where_target_differs = both_differ / np.maximum(target_differs, 1e-300)
        elsewhere = (column_differs - both_differ) / np.maximum(len(y) - target_differs, 1e-300)
        return Ranking(where_target_differs - elsewhere)

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        rows, width = labelled.rows.shape
        sums = 3 * 8 * width * math.ceil(rows / _QUERIES_PER_TASK)
        queries = capacity().threads * 8 * min(rows, _QUERIES_PER_TASK) * width
        working = search_bytes(rows, width, self.n_neighbors, 0) + sums + queries
        footprint = Footprint(cell=16, held=2 * 8 * rows * width, finish=working, densifies=True)
        return labelled.rows.room_for(footprint, f"relief on {rows:,} rows")

    def uses_numba(self, labelled: LabelledData, auto_size: bool) -> bool:
        return False  # `search_bytes` counts it


def _relieff(shared: tuple[Array, Array, dict[int, Index], int], start: int) -> Array:
    """For one task's rows: each column's differences from the misses, less those from the hits.

    Hits are neighbours in a row's own class, and misses those in each other class. `indexes` has an
    index for each class, by its first row.
    """
    from dimpipe.selection.filter.relief_loops import add_differences

    x, y, indexes, n_neighbors = shared
    rows = np.arange(start, min(start + _QUERIES_PER_TASK, len(y)))
    class_counts, total = np.bincount(y), np.zeros(x.shape[1])
    for first, index in indexes.items():
        size, in_class = class_counts[y[first]], y[rows] == y[first]
        inside, outside = rows[in_class], rows[~in_class]
        if len(inside) and size > 1:
            queries, count = x[inside], min(n_neighbors, size - 1)
            hits = index.search(queries, count, inside - first).rows
            add_differences(queries, index.reference, hits, np.full(hits.shape, -1 / count), total)
        if len(outside):
            queries, count = x[outside], min(n_neighbors, size)
            misses = index.search(queries, count).rows
            # A class weighs as much as its share of the rows outside the query's own class.
            shares = size / (len(y) - class_counts[y[outside]])
            weights = np.repeat(shares[:, None] / count, count, axis=1)
            add_differences(queries, index.reference, misses, weights, total)
    return total


def _rrelieff(shared: tuple[Array, Array, Index, int], start: int) -> Array:
    """For one task's rows, the paper's N_dC&dA, N_dA and N_dC, for each column.

    They sum differences from neighbours: the target's times the column's, and each alone.
    """
    from dimpipe.selection.filter.relief_loops import add_differences

    x, y, index, count = shared
    rows = np.arange(start, min(start + _QUERIES_PER_TASK, len(y)))
    queries, sums = x[rows], np.zeros((3, x.shape[1]))
    neighbors = index.search(queries, count, rows).rows
    target_differences = np.abs(y[neighbors] - y[rows, None]) / count
    add_differences(queries, x, neighbors, target_differences, sums[0])
    add_differences(queries, x, neighbors, np.full(neighbors.shape, 1 / count), sums[1])
    sums[2] = target_differences.sum()
    return sums
