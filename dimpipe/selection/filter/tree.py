"""The importances of scikit-learn's decision tree. It holds the rows, so large data is sampled."""

from typing import Annotated

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.access import Access
from dimpipe.engine.passes import map_tasks
from dimpipe.learners.uses_target import LabelledData
from dimpipe.params import Count, doc
from dimpipe.selection.filter.criterion import Filter, Ranking
from dimpipe.stats.columns import gather_columns, gather_sparse, holding_footprint
from dimpipe.units import MB

# What importing `sklearn.tree` adds to a process.
_SKLEARN_BYTES = 140 * MB
# A numeric target is rounded to this share of its range. Its sums are then exact in any order, so
# that rounding cannot break a tie one way for dense rows and another for sparse ones.
_TARGET_STEP = 2.0**-32


class Tree(Filter, title="tree"):
    """Each column's share of the impurity that a decision tree removes.

    It samples 50,000 rows unless `max_rows` is set.
    """

    default_max_rows = 50_000

    max_depth: Annotated[Count | None, doc("By default, until the leaves are pure.")] = None
    min_samples_leaf: Annotated[Count, doc("The fewest rows in a leaf.")] = 1

    def needs_numbers(self, labelled: LabelledData) -> bool:
        return True

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        rows, y = labelled.rows.unscaled(), labelled.y[:]
        if rows.sparse:
            x = gather_sparse(rows)[0].tocsc()
            columns = np.split(x.data, x.indptr[1:-1])
        else:
            x = gather_columns(rows).T
            columns = list(x.T)
        # scikit-learn rounds to float32 and takes values within 1e-7 for equal. Ranks lose nothing.
        for values in columns:
            values[:] = _ranks_from_zero(values)
        if not labelled.n_classes:
            y = np.rint((y - y.mean()) / np.ptp(y) / _TARGET_STEP) * _TARGET_STEP
        shared = x, y, labelled.n_classes, seed
        [importances] = map_tasks(_importances, shared, [self], label="growing a tree")
        return Ranking(importances)

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        rows = labelled.rows.unscaled()
        height, width = rows.shape
        leaves = min(height // self.min_samples_leaf, 2 ** min(self.max_depth or 64, 64))
        # There are two nodes for each leaf, in arrays that grow by doubling.
        tree = 4 * leaves * (64 + 8 * max(labelled.n_classes, 1))
        footprint = holding_footprint(rows, tree + 96 * height + 160 * width)
        return rows.room_for(footprint, f"a tree on {height:,} rows")

    def held_bytes(self, labelled: LabelledData) -> int:
        return _SKLEARN_BYTES

    def uses_numba(self, labelled: LabelledData, auto_size: bool) -> bool:
        return False


def _ranks_from_zero(values: Array) -> Array:
    """Whole numbers in the order of the values. Zero stays zero, so a sparse column stays so."""
    _, ranks = np.unique(np.append(values, 0), return_inverse=True)
    return ranks[:-1] - ranks[-1]


def _importances(shared: tuple[Matrix, Array, int, int], tree: Tree) -> Array:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    x, y, n_classes, seed = shared
    if not isinstance(x, np.ndarray):  # scikit-learn's trees take no 64-bit indices
        x = type(x)((x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32)), x.shape)
    kind = DecisionTreeClassifier if n_classes else DecisionTreeRegressor
    model = kind(
        max_depth=tree.max_depth, min_samples_leaf=tree.min_samples_leaf, random_state=seed % 2**32
    )
    return model.fit(x, y).feature_importances_
