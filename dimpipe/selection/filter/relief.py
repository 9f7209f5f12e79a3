"""Relief. It needs the rows themselves, and so samples large data."""

from typing import Annotated, Any

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.points import as_dense
from dimpipe.engine.access import Access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import map_tasks
from dimpipe.neighbors import build_index, search_bytes
from dimpipe.params import Count, doc
from dimpipe.selection.filter.criterion import Evidence, Filter, Ranking
from dimpipe.stats.sampling import gather_rows

_QUERIES_PER_TASK = 256


class Relief(Filter, title="relief"):
    """How much more a column differs from near rows of other classes than of the row's own.

    ReliefF, or RReliefF for a numeric target (Robnik-Sikonja and Kononenko, 2003), with Euclidean
    neighbours on columns scaled to their ranges. It samples 10,000 rows unless `max_rows` is set.
    """

    default_max_rows = 10_000

    n_neighbors: Annotated[Count, doc("Neighbours in each class.")] = 10

    def plan(self, evidence: Evidence, size: int) -> Access:
        rows, width = evidence.data.shape
        values, tasks = 8 * rows * width, -(-rows // _QUERIES_PER_TASK)
        working = search_bytes(rows, width, self.n_neighbors, 0) + 3 * 8 * width * tasks
        working += capacity().threads * 8 * min(rows, _QUERIES_PER_TASK) * width
        footprint = Footprint(cell=16, held=2 * values, finish=working, densifies=True)
        return evidence.rows.room_for(footprint, f"relief on {rows:,} rows")

    def ranking(self, evidence: Evidence) -> Ranking:
        self.plan(evidence, 1)
        y = evidence.y
        values = as_dense(
            gather_rows(evidence.data, np.arange(len(y)), FLOAT64, label="loading rows")
        )
        values -= values.min(axis=0)
        values /= np.where((ranges := values.max(axis=0)) > 0, ranges, 1)
        if evidence.n_classes:
            # Class by class, so that each class's rows are a view.
            order = np.argsort(y, kind="stable")
            values, y = values[order], y[order]
            ends = np.cumsum(np.unique(y, return_counts=True)[1]).tolist()
        else:
            y, ends = (y - y.min()) / np.ptp(y), [len(y)]
        spans = [slice(*span) for span in zip([0, *ends], ends, strict=False)]
        shared = (
            values,
            y,
            [(span, build_index(values[span])) for span in spans],
            self.n_neighbors,
        )
        starts = range(0, len(y), _QUERIES_PER_TASK)
        if evidence.n_classes:
            return Ranking(np.sum(map_tasks(_relieff, shared, starts, label="relief"), 0) / len(y))
        both, apart, unlike = np.sum(map_tasks(_rrelieff, shared, starts, label="relief"), 0)
        alike = len(y) - unlike
        return Ranking(
            both / np.maximum(unlike, 1e-300) - (apart - both) / np.maximum(alike, 1e-300)
        )


def _relieff(shared: tuple[Array, Array, list[Any], int], start: int) -> Array:
    from dimpipe.selection.filter.relief_loops import add_differences

    values, y, classes, wanted = shared
    rows = np.arange(start, min(start + _QUERIES_PER_TASK, len(y)))
    others = len(y) - np.bincount(y)[y[rows]]
    total = np.zeros(values.shape[1])
    for span, index in classes:
        size, own = span.stop - span.start, (rows >= span.start) & (rows < span.stop)
        for some, hits in ((own, True), (~own, False)):
            count = min(wanted, size - hits)
            if count and some.any():
                queries = values[rows[some]]
                near = index.search(queries, count, rows[some] - span.start if hits else None).rows
                # A class's misses count by its share of the rows outside the query's own class.
                weights = -np.ones(len(near)) if hits else size / others[some]
                weights = np.repeat(weights[:, None] / count, count, axis=1)
                add_differences(queries, index.reference, near, weights, total)
    return total


def _rrelieff(shared: tuple[Array, Array, list[Any], int], start: int) -> Array:
    """Sums over neighbours of differences: in column and target both, in each alone."""
    from dimpipe.selection.filter.relief_loops import add_differences

    values, y, [(_, index)], wanted = shared
    rows, count = np.arange(start, min(start + _QUERIES_PER_TASK, len(y))), min(wanted, len(y) - 1)
    queries, sums = values[rows], np.zeros((3, values.shape[1]))
    near = index.search(queries, count, rows).rows
    unlike = np.abs(y[near] - y[rows, None]) / count
    add_differences(queries, values, near, unlike, sums[0])
    add_differences(queries, values, near, np.full(near.shape, 1 / count), sums[1])
    sums[2] = unlike.sum()
    return sums
