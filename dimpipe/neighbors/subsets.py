"""Exact neighbours by each of many subsets of the columns, sharing work where they overlap."""

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE
from dimpipe.neighbors.search import build_index

# With more columns of its own than this, a subset is searched more quickly by BLAS.
_MAX_OWN_COLUMNS = 24
# A k-d tree on d columns beats brute force from the first number of rows times 2**(d / 2). To beat
# shortlists it takes the second number, times that and the number of subsets that share them.
_TREE_ROWS, _TREE_ROWS_PER_SUBSET = 3000, 1000
_MAX_TREE_COLUMNS = 8
# Shortlists pay when this many subsets share them, and the neighbours are few.
_MIN_SHORTLIST_SUBSETS, _MAX_SHORTLIST_NEIGHBORS = 8, 32
# The last bits of a float32 distance hold a position in the shortlist, so it cannot be longer.
_MAX_SHORTLIST = 2**12


def kneighbors_by_subset(
    train: Array, test: Array, shared: Array, own: Array, n_neighbors: int
) -> Array:
    """Subsets x queries x neighbours: numbers of training rows, in any order.

    `train` and `test` are columns x rows. Each subset is the `shared` columns and a row of `own`.
    The search runs in the calling thread.
    """
    from dimpipe.neighbors import subset_loops as loops

    if len(own) == 1:
        own = np.append(shared, own)[None]
        shared = shared[:0]
    width, n_rows = train.shape
    n_subsets, n_own = own.shape
    size = len(shared) + n_own
    subsets = (np.append(shared, columns) for columns in own)
    use_shortlists = (
        n_own == 1
        and n_subsets >= _MIN_SHORTLIST_SUBSETS
        and n_neighbors <= _MAX_SHORTLIST_NEIGHBORS
    )
    tree_rows = _TREE_ROWS_PER_SUBSET * n_subsets if use_shortlists else _TREE_ROWS

    # Trees and shortlists leave -1 for a query that they cannot settle.
    found = np.full((n_subsets, test.shape[1], n_neighbors), -1, np.int32)
    if size == 1:
        train, test = train[own[:, 0]], test[own[:, 0]]
        loops.search_sorted(train, _stable_order(train), test, np.argsort(test), found)
        return found
    if size <= _MAX_TREE_COLUMNS and n_rows > max(tree_rows * 2 ** (size / 2), n_neighbors):
        for rows, columns in zip(found, subsets, strict=True):
            _search_tree(train[columns].T, test[columns].T, rows)
    elif use_shortlists:
        length = _shortlist_length(n_rows, len(shared), n_neighbors)
        added, test_added = train[own[:, 0]].T.copy(), test[own[:, 0]].T.copy()
        loops.search_shortlists(train[shared], added, test[shared], test_added, length, found)
    elif size == width - 1 and n_own > 1:
        # What a subset's column numbers lack of their full sum is its missing column.
        dropped = sum(range(width)) - shared.sum() - own.sum(axis=1)
        kept = np.setdiff1d(np.arange(width), dropped)
        loops.search_dropping_each(train, test, kept, dropped, found)
        return found
    elif n_own > _MAX_OWN_COLUMNS:
        for rows, columns in zip(found, subsets, strict=True):
            rows[:] = build_index(train[columns].T).search(test[columns].T, n_neighbors).rows
        return found
    loops.search_unsettled(train, test, shared, own, found)
    return found


def _stable_order(columns: Array) -> Array:
    """A stable argsort of each column. NumPy's unstable sort is quicker, where there is no tie."""
    order = np.argsort(columns)
    values = np.take_along_axis(columns, order, axis=1)
    tied = (values[:, 1:] == values[:, :-1]).any(axis=1)
    order[tied] = np.argsort(columns[tied], stable=True)
    return order


def _search_tree(train: Array, test: Array, found: Array) -> None:
    """Fill in the neighbours of each query, unless another row ties with the last of them."""
    from scipy.spatial import KDTree

    tree = KDTree(train, balanced_tree=False, compact_nodes=False)
    distances, rows = tree.query(test, found.shape[1] + 1)
    untied = distances[:, -1] > distances[:, -2] * (1 + 2 * TIE)
    found[untied] = rows[untied, :-1]


def _shortlist_length(n_rows: int, n_shared: int, n_neighbors: int) -> int:
    """A length that holds most queries' neighbours, if the columns have similar spreads."""
    factor = 2.5 if n_shared == 1 else 1.2
    return min(round(factor * np.sqrt(n_rows * n_neighbors)) + 4 * n_neighbors, _MAX_SHORTLIST)
