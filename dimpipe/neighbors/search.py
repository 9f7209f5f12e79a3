"""Searches any index for the neighbours of many rows, in parallel."""

from typing import Protocol

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.passes import map_tasks
from dimpipe.neighbors.exact import ExactIndex, Neighbours, search_bytes
from dimpipe.neighbors.pairs import nearest_pairs, pair_bytes
from dimpipe.neighbors.sparse import SparseIndex

_QUERIES_PER_TASK = 1024
# Candidates beyond those wanted, which leave room for rounding and for a few ties.
_SPARE = 4


class Index(Protocol):
    """Rows, ready to be searched as an `ExactIndex` is."""

    @property
    def reference(self) -> Matrix: ...

    def search(self, queries: Matrix, count: int, own: Array | None = None) -> Neighbours: ...


def build_index(reference: Matrix) -> Index:
    return (ExactIndex if isinstance(reference, np.ndarray) else SparseIndex).of(reference)


def kneighbors(
    index: Index, count: int, queries: Matrix | None = None, *, label: str = "neighbours"
) -> Neighbours:
    """Without `queries`: each row's neighbours among the other rows."""
    total = (index.reference if queries is None else queries).shape[0]
    spans = [
        slice(start, min(start + _QUERIES_PER_TASK, total))
        for start in range(0, total, _QUERIES_PER_TASK)
    ]
    if queries is None and isinstance(index, ExactIndex) and index.tree is None:
        candidates, bounds = nearest_pairs(
            index.rounded, index.least_norms(), count + _SPARE, label
        )
        reach = np.sqrt(np.maximum(bounds, 0)) * index.unit
        lists = [(span, candidates[span], reach[span]) for span in spans]
        parts = map_tasks(_confirm_span, (index, count), lists, label="measuring " + label)
    else:
        parts = map_tasks(_search_span, (index, queries, count), spans, label=label)
    rows = np.concatenate([part.rows for part in parts])
    return Neighbours(rows, np.concatenate([part.distances for part in parts]))


def own_search_bytes(rows: int, width: int, count: int) -> int:
    """As `search_bytes`, for the neighbours of the reference's own rows."""
    return search_bytes(rows, width, count, rows) + pair_bytes(rows, count + _SPARE)


def _search_span(shared: tuple[Index, Matrix | None, int], span: slice) -> Neighbours:
    index, queries, count = shared
    if queries is None:
        return index.search(index.reference[span], count, np.arange(span.start, span.stop))
    return index.search(queries[span], count)


def _confirm_span(shared: tuple[ExactIndex, int], lists: tuple[slice, Array, Array]) -> Neighbours:
    (index, count), (span, candidates, reach) = shared, lists
    own = np.arange(span.start, span.stop)
    return index.among(candidates, reach, index.reference[span], count, own)
