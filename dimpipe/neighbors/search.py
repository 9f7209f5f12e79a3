"""Chooses an index for some rows, searches it in parallel, and states the memory that takes."""

import math
from itertools import combinations, pairwise

import numpy as np

from dimpipe.arrays.core import FLOAT32, Array, Matrix
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.passes import map_tasks
from dimpipe.neighbors.approximate import ApproximateIndex
from dimpipe.neighbors.exact import (
    TILE_QUERIES,
    TILE_ROWS,
    DenseIndex,
    Index,
    Neighbors,
    SparseIndex,
)
from dimpipe.neighbors.tree import MAX_AXES
from dimpipe.units import MB

# Up to this many rows, an approximate search saves too little to be worth its misses.
_MAX_EXACT_ROWS = 100_000
# What loading Faiss adds to a process.
_FAISS_BYTES = 100 * MB
_QUERIES_PER_TASK = 1024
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
    return ApproximateIndex.if_quicker(index, approximate_for) or index


def kneighbors(
    index: Index, n_neighbors: int, queries: Matrix | None = None, *, label: str = "neighbours"
) -> Neighbors:
    """Search in parallel. Without `queries`, find each reference row's nearest other rows."""
    n_queries = (index.reference if queries is None else queries).shape[0]
    spans = [
        slice(start, min(start + _QUERIES_PER_TASK, n_queries))
        for start in range(0, n_queries, _QUERIES_PER_TASK)
    ]
    if queries is None and isinstance(index, DenseIndex) and index.tree is None:
        candidates, radius = _symmetric_candidates(index, n_neighbors + _EXTRA_CANDIDATES, label)
        items = [(span, candidates[span], radius[span]) for span in spans]
        parts = map_tasks(_rerank_span, (index, n_neighbors), items, label="measuring " + label)
    else:
        parts = map_tasks(_search_span, (index, queries, n_neighbors), spans, label=label)
    rows = np.concatenate([part.rows for part in parts])
    return Neighbors(rows, np.concatenate([part.distances for part in parts]))


def _search_span(shared: tuple[Index, Matrix | None, int], span: slice) -> Neighbors:
    index, queries, n_neighbors = shared
    if queries is None:
        return index.search(index.reference[span], n_neighbors, np.arange(span.start, span.stop))
    return index.search(queries[span], n_neighbors)


def _rerank_span(shared: tuple[DenseIndex, int], item: tuple[slice, Array, Array]) -> Neighbors:
    index, n_neighbors = shared
    span, candidates, radius = item
    themselves = np.arange(span.start, span.stop)
    return index.rerank(candidates, radius, index.reference[span], n_neighbors, themselves)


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
    index = n_rows * (4 * width + 8 + 24 * MAX_AXES)
    tiles = 4 * TILE_QUERIES * TILE_ROWS + 20 * min(TILE_QUERIES, max(n_rows, n_queries)) * width
    results = 2 * 16 * n_queries * n_neighbors
    return NUMBA_BYTES + index + results + capacity().threads * tiles


def self_search_bytes(n_rows: int, width: int, n_neighbors: int) -> int:
    """`search_bytes` for `kneighbors` without queries, which also holds lists of candidates."""
    # A row has a list for each band and each running task, and three more in the merge.
    n_lists = _band_count(n_rows) + capacity().threads + 3
    lists = 12 * n_rows * (n_neighbors + _EXTRA_CANDIDATES) * n_lists
    return search_bytes(n_rows, width, n_neighbors, n_rows) + lists


def approximate_index_bytes(n_rows: int, width: int) -> int:
    """What `approximate_for` may add to an index of dense rows. Faiss's lists grow by doubling."""
    if n_rows <= _MAX_EXACT_ROWS:
        return 0
    return _FAISS_BYTES + 2 * n_rows * (4 * width + 8)
