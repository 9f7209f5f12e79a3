"""Chooses an index for some rows, searches it in parallel, and states the memory that takes."""

import math
from itertools import combinations, pairwise

import numpy as np

from dimpipe.arrays.core import FLOAT32, Array, Matrix
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.passes import map_tasks
from dimpipe.neighbors.approximate import BATCH, ApproximateIndex, Partition, cluster_count
from dimpipe.neighbors.exact import (
    TILE_QUERIES,
    TILE_ROWS,
    DenseIndex,
    Index,
    Neighbors,
    SparseIndex,
)
from dimpipe.neighbors.tree import MAX_AXES

# Up to this many rows, an approximate search saves too little to be worth its misses.
_MAX_EXACT_ROWS = 20_000
# Up to this many, there is room for the lists with which an exact search measures each pair once.
# That is quicker than an approximate search which measures more than this share of the rows.
_MAX_PAIRED_ROWS, _MAX_SCANNED_SHARE = 100_000, 0.3
_QUERIES_PER_TASK = 1024
# What a k-d tree takes for each row.
_TREE_BYTES = 24 * MAX_AXES
# A square tile of products is 4 MB: it is still in the processor's cache when it is scanned.
_PAIR_TILE = 1024
# Candidates beyond the neighbours wanted, which leave room for rounding and for a few ties.
_EXTRA_CANDIDATES = 4


def build_index(reference: Matrix, approximate_for: int | None = None) -> Index:
    """An index of dense or CSR rows.

    It is exact, unless `approximate_for` gives a number of neighbours, the rows are very many, and
    an approximate index finds that many more quickly at a high recall.
    """
    if not isinstance(reference, np.ndarray):
        return SparseIndex.of(reference)
    index = DenseIndex.of(reference)
    if approximate_for is None or index.tree or len(reference) <= _MAX_EXACT_ROWS:
        return index
    max_share = _MAX_SCANNED_SHARE if len(reference) <= _MAX_PAIRED_ROWS else 1
    return ApproximateIndex.tuned(index, approximate_for, max_share) or index


def restore_index(reference: Array, partition: Partition) -> Index:
    """The approximate index that had this partition."""
    return ApproximateIndex.of(DenseIndex.of(reference, try_tree=False), partition)


def kneighbors(
    index: Index, n_neighbors: int, queries: Matrix | None = None, *, label: str = "neighbours"
) -> Neighbors:
    """Search in parallel. Without `queries`, find each reference row's nearest other rows."""
    n_queries = (index.reference if queries is None else queries).shape[0]
    order = index.search_order() if queries is None else np.arange(n_queries)
    spans = [order[top : top + _QUERIES_PER_TASK] for top in range(0, n_queries, _QUERIES_PER_TASK)]
    paired = queries is None and n_queries <= _MAX_PAIRED_ROWS
    if paired and isinstance(index, DenseIndex) and index.tree is None:
        candidates, radius = _symmetric_candidates(index, n_neighbors + _EXTRA_CANDIDATES, label)
        items = [(span, candidates[span], radius[span]) for span in spans]
        del candidates
        parts = map_tasks(_rerank_span, (index, n_neighbors), items, label="measuring " + label)
    else:
        parts = map_tasks(_search_span, (index, queries, n_neighbors), spans, label=label)
    shape = n_queries, n_neighbors
    found = Neighbors(np.empty(shape, np.intp), np.empty(shape))
    for span, part in zip(spans, parts, strict=True):
        found.rows[span], found.distances[span] = part.rows, part.distances
    return found


def _search_span(shared: tuple[Index, Matrix | None, int], span: Array) -> Neighbors:
    index, queries, n_neighbors = shared
    if queries is None:
        return index.search(_rows_at(index.reference, span), n_neighbors, span.astype(np.intp))
    return index.search(_rows_at(queries, span), n_neighbors)


def _rerank_span(shared: tuple[DenseIndex, int], item: tuple[Array, Array, Array]) -> Neighbors:
    index, n_neighbors = shared
    span, candidates, radius = item
    return index.rerank(candidates, radius, _rows_at(index.reference, span), n_neighbors, span)


def _rows_at(rows: Matrix, span: Array) -> Matrix:
    """Consecutive rows are not copied."""
    return rows[span[0] : span[-1] + 1] if (np.diff(span) == 1).all() else rows[span]


def _symmetric_candidates(index: DenseIndex, count: int, label: str) -> tuple[Array, Array]:
    """For each row, `count` other rows (-1 if too few), and a radius that holds no others.

    Distances are symmetric, so each pair is multiplied only once: the rows are cut into bands, and
    a task takes a band with itself or with a later one, and lists candidates for the rows of both.
    """
    n_rows = len(index.rounded)
    n_bands = _band_count(n_rows)
    edges = [n_rows * band // n_bands for band in range(n_bands + 1)]
    bands = [range(start, stop) for start, stop in pairwise(edges)]
    # The longer tasks go first, so that the threads end together.
    tasks = [*combinations(bands, 2), *((band, band) for band in bands)]
    shared = index.rounded, index.lower_norms(), count
    results = map_tasks(_candidates_between, shared, tasks, label=label)
    candidates, squares = np.empty((n_rows, count), np.intp), np.empty(n_rows)
    for band in bands:
        lists = [result[band.start] for result in results if band.start in result]
        bounds, rows = (np.hstack(arrays) for arrays in zip(*lists, strict=True))
        lowest = np.argpartition(bounds, count - 1, axis=1)[:, :count]
        candidates[band] = np.take_along_axis(rows, lowest, axis=1)
        squares[band] = np.take_along_axis(bounds, lowest[:, -1:], axis=1)[:, 0]
    return candidates, np.sqrt(np.maximum(squares, 0)) * index.scale


def _band_count(n_rows: int) -> int:
    """Enough bands for a few tasks in each thread. More are slower: each task's lists start empty,
    and rule out little until they fill.
    """
    n_threads = capacity().workers * capacity().threads
    return min(2 * math.ceil(n_threads**0.5), math.ceil(n_rows / _PAIR_TILE))


def _candidates_between(
    shared: tuple[Array, Array, int], bands: tuple[range, range]
) -> dict[int, tuple[Array, Array]]:
    """For each of two bands, keyed by its first row: its rows' lower bounds and candidates."""
    from dimpipe.neighbors.loops import push_pairs

    rounded, norms, count = shared
    upper, lower = bands
    bounds = np.full((len(rounded), count), np.inf)
    rows = np.full(bounds.shape, -1, np.int32)
    buffer = np.empty(_PAIR_TILE**2, FLOAT32)
    for top in upper[::_PAIR_TILE]:
        queries = rounded[top : min(top + _PAIR_TILE, upper.stop)]
        for left in range(max(top, lower.start), lower.stop, _PAIR_TILE):
            others = rounded[left : min(left + _PAIR_TILE, lower.stop)]
            tile = buffer[: len(queries) * len(others)].reshape(len(queries), -1)
            push_pairs(np.matmul(queries, others.T, out=tile), norms, top, left, bounds, rows)
    return {band.start: (bounds[band], rows[band]) for band in bands}


def search_bytes(n_rows: int, width: int, n_neighbors: int, n_queries: int) -> int:
    """The memory of Numba, an exact index and a search in every thread, besides the rows."""
    index = n_rows * (4 * width + 8 + _TREE_BYTES)
    tiles = 4 * TILE_QUERIES * TILE_ROWS + 20 * min(TILE_QUERIES, max(n_rows, n_queries)) * width
    results = 2 * 16 * n_queries * n_neighbors
    return NUMBA_BYTES + index + results + capacity().threads * tiles


def self_search_bytes(n_rows: int, width: int, n_neighbors: int) -> int:
    """`search_bytes` for `kneighbors` without queries, which also holds lists of candidates."""
    # A row has a list for each band and each running task, and three more in the merge.
    n_lists = _band_count(n_rows) + capacity().threads + 3
    paired = min(n_rows, _MAX_PAIRED_ROWS)  # more rows may be this few once repeats are dropped
    lists = 12 * paired * (n_neighbors + _EXTRA_CANDIDATES) * n_lists
    with_lists = search_bytes(paired, width, n_neighbors, paired) + lists
    return max(with_lists, search_bytes(n_rows, width, n_neighbors, n_rows))


def approximate_index_bytes(n_rows: int, width: int) -> int:
    """What `approximate_for` may add to an index of dense rows: a copy, and threads' batches."""
    if n_rows <= _MAX_EXACT_ROWS:
        return 0
    clusters = cluster_count(n_rows)
    batches = capacity().threads * BATCH * (4 * clusters + 16 * width)
    panels = (n_rows + 16 * clusters) * (4 * width + 16)
    return max(panels - n_rows * _TREE_BYTES, 0) + batches  # it takes the place of a tree
