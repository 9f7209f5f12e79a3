"""A decision tree's importances. It needs the rows themselves, and so samples large data."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.access import Access
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import reserving
from dimpipe.params import Count, doc
from dimpipe.selection.filter.criterion import Evidence, Filter, Ranking
from dimpipe.stats.columns import gather_columns, gather_sparse, holding_footprint


class Tree(Filter, title="tree"):
    """Each column's share of the impurity that a decision tree removes.

    It samples 50,000 rows unless `max_rows` is set.
    """

    default_max_rows = 50_000

    max_depth: Annotated[Count | None, doc("By default, until the leaves are pure.")] = None
    min_samples_leaf: Annotated[Count, doc("The fewest rows in a leaf.")] = 1

    def plan(self, evidence: Evidence, size: int) -> Access:
        rows, (height, width) = evidence.rows.unscaled(), evidence.data.shape
        # The sorted entries take the place of the blocks' parts. Each waiting node lists columns.
        working = 160 * height + 24 * width * (4 + height.bit_length())
        with reserving(NUMBA_BYTES):
            return rows.room_for(holding_footprint(rows, working), f"a tree on {height:,} rows")

    def ranking(self, evidence: Evidence) -> Ranking:
        self.plan(evidence, 1)
        rows = evidence.rows.unscaled()
        columns = gather_sparse(rows)[0].T.tocsr() if rows.sparse else gather_columns(rows)
        shared = columns, evidence.y, evidence.n_classes, evidence.seed
        [removed] = map_tasks(_grown, shared, [self], label="growing a tree")
        return Ranking(removed / (removed.sum() or 1))


def _grown(shared: tuple[Matrix, Array, int, int], tree: Tree) -> Array:
    from dimpipe.selection.filter.decision_tree import removed_impurity

    columns, y, classes, seed = shared
    labels = y.astype(np.int32) if classes else np.zeros(len(y), np.int32)
    amounts = np.ones(len(y)) if classes else (y - y.mean()) / np.ptp(y)
    limits = tree.max_depth or -1, tree.min_samples_leaf
    return removed_impurity(*_ranked(columns), labels, amounts, *limits, seed % 2**63)


def _ranked(columns: Matrix) -> tuple[Array, Array]:
    """The entries that are not zero, and where each column's start."""
    entries, starts = np.empty((columns.size, 2), np.int32), [0]
    for rows, values in _each(columns):
        order = np.flatnonzero(values)
        order = order[values[order].argsort()]
        values, own = values[order], entries[starts[-1] : starts[-1] + len(order)]
        ranks = np.cumsum(values != np.concatenate([[0], values[:-1]]))
        own[:, 0], own[:, 1] = rows[order], np.where(values < 0, ranks - 1 - len(ranks), ranks)
        starts.append(starts[-1] + len(order))
    return entries, np.array(starts)


def _each(columns: Matrix) -> Iterator[tuple[Array, Array]]:
    if isinstance(columns, np.ndarray):
        rows = np.arange(columns.shape[1])
        return ((rows, values) for values in columns)
    spans = (slice(*span) for span in pairwise(columns.indptr.tolist()))
    return ((columns.indices[span], columns.data[span]) for span in spans)
