"""Nearest neighbours by Euclidean distance. Of tied neighbours, the lower row comes first.

Tiles of float32 products, by BLAS, rule out nearly every row; or a tree does, if the rows spread
along few axes. Those left in doubt are measured in float64, so the answer does not depend on which
it was, nor on tiles, threads or BLAS. Only `quickest_index` may give an approximate search.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.algorithms.approximate import FAISS_BYTES, InvertedFile
from dimpipe.algorithms.sampling import draw_rows
from dimpipe.core.budget import NUMBA_BYTES
from dimpipe.core.engine import capacity
from dimpipe.core.passes import map_tasks
from dimpipe.numerics.arrays import FLOAT32, Array, roundoff
from dimpipe.numerics.tree import MOST_AXES, ProjectedTree, candidate_count

# A tile of products is 4 MB: it is still in the processor's cache when it is scanned.
_TILE_QUERIES = 512
_TILE_ROWS = 2048
_QUERIES_PER_TASK = 2 * _TILE_QUERIES
# Keeps the bounds true for values whose float32 products underflow.
_SMALLEST_NORM = 1e-25
# Up to this many rows, an approximate search saves too little to be worth its misses.
_MOST_EXACT_ROWS = 100_000
_RECALL_QUERIES, _WANTED_RECALL = 500, 0.98
# Scanning more of the clusters than this is slower than BLAS on all of them.
_MOST_PROBED_SHARE = 1 / 16


@dataclass(frozen=True)
class Neighbours:
    """For each query, its nearest rows of the reference, nearest first."""

    rows: Array
    distances: Array


@dataclass(frozen=True, eq=False)
class ExactIndex:
    """Dense rows, ready to be searched. A search runs in the thread that asks for it."""

    reference: Array
    centre: Array
    unit: float
    rounded: Array
    """`(reference - centre) / unit` in float32."""
    norms: Array
    tree: ProjectedTree | None

    @classmethod
    def of(cls, reference: Array) -> Self:
        reference = _floats(reference)
        centre = reference.mean(axis=0, dtype=float)
        unit = float(np.max(reference.max(axis=0).astype(float) - reference.min(axis=0))) or 1.0
        rounded, norms = _rounded(reference, centre, unit)
        tree = ProjectedTree.if_quicker(reference, centre, rounded)
        return cls(reference, centre, unit, rounded, norms, tree)

    def search(self, queries: Array, count: int, own: Array | None = None) -> Neighbours:
        """`own` gives for each query a row that is not its neighbour, such as itself, or -1."""
        own = np.full(len(queries), -1) if own is None else own
        assert 0 < count <= len(self.reference) - (own >= 0).any()
        if self.tree is None or not len(queries):
            return self._scan(queries, count, own)
        candidates, reach = self.tree.candidates(queries, candidate_count(count))
        return self.among(candidates, reach, queries, count, own)

    def among(
        self, candidates: Array, reach: Array | float, queries: Array, count: int, own: Array
    ) -> Neighbours:
        """The nearest candidates; or of all rows, for a query with too few of them within reach."""
        from dimpipe.numerics.nearest import choose_among

        rows = np.full((len(queries), count), len(self.reference))
        distances = np.full(rows.shape, np.inf)
        choose_among(candidates, _floats(queries), self.reference, own, distances, rows)
        np.sqrt(distances, out=distances)
        if len(doubtful := np.flatnonzero(~(distances[:, -1] < reach))):
            scanned = self._scan(queries[doubtful], count, own[doubtful])
            rows[doubtful], distances[doubtful] = scanned.rows, scanned.distances
        return Neighbours(rows, distances)

    def _scan(self, queries: Array, count: int, own: Array) -> Neighbours:
        from dimpipe.numerics.nearest import refine

        height, width = self.reference.shape
        rows = np.full((len(queries), count), height)
        squares = np.full(rows.shape, np.inf)
        error = 2 * (width + 8) * roundoff(FLOAT32)
        buffer = np.empty(min(len(queries), _TILE_QUERIES) * min(height, _TILE_ROWS), FLOAT32)
        for start in range(0, len(queries), _TILE_QUERIES):
            span = slice(start, start + _TILE_QUERIES)
            exact = _floats(queries[span])
            rounded, norms = _rounded(exact, self.centre, self.unit)
            found = np.full((len(exact), count), np.inf), squares[span], rows[span]
            for first in range(0, height, _TILE_ROWS):
                tile = slice(first, first + _TILE_ROWS)
                shape = len(exact), len(self.norms[tile])
                products = buffer[: shape[0] * shape[1]].reshape(shape)
                np.matmul(rounded, self.rounded[tile].T, out=products)
                bounding = products, norms, self.norms[tile], error
                refine(*bounding, first, exact, self.reference, own[span], *found)
        return Neighbours(rows, np.sqrt(squares, out=squares))


@dataclass(frozen=True, eq=False)
class ApproximateIndex:
    """Distances are exact, but some true neighbours are missed."""

    exact: ExactIndex
    file: InvertedFile
    probes: int
    recall: float = 0.0
    """The share of true neighbours that it finds, measured on a sample of the reference."""

    @property
    def reference(self) -> Array:
        return self.exact.reference

    def search(self, queries: Array, count: int, own: Array | None = None) -> Neighbours:
        own = np.full(len(queries), -1) if own is None else own
        rounded = _rounded(queries, self.exact.centre, self.exact.unit)[0]
        candidates = self.file.candidates(rounded, count + 1, self.probes)
        return self.exact.among(candidates, np.inf, queries, count, own)


Index = ExactIndex | ApproximateIndex


def quickest_index(reference: Array, count: int) -> Index:
    """Approximate for very many rows that suit no tree, if that is quicker at a high recall."""
    exact = ExactIndex.of(reference)
    if exact.tree is not None or len(reference) <= _MOST_EXACT_ROWS:
        return exact
    own = draw_rows(len(reference), 2 * _RECALL_QUERIES, seed=1)
    truth = exact.search(reference[own], count, own).distances[:, -1:]

    def recall(index: ApproximateIndex, part: slice) -> float:
        found = index.search(reference[own[part]], count, own[part])
        return float(np.mean(found.distances <= truth[part]))

    index = ApproximateIndex(exact, InvertedFile.of(exact.rounded), probes=2)
    while index.probes <= _MOST_PROBED_SHARE * index.file.clusters:
        # Half of the sample chooses the setting, and the other half measures it.
        if recall(index, slice(0, None, 2)) >= _WANTED_RECALL:
            return replace(index, recall=recall(index, slice(1, None, 2)))
        index = replace(index, probes=index.probes + index.probes // 2)
    return exact


def nearest_neighbours(
    reference: Array | Index, count: int, queries: Array | None = None, *, label: str = "neighbours"
) -> Neighbours:
    """Search in parallel. Without `queries`: each row's neighbours among the other rows."""
    index = ExactIndex.of(reference) if isinstance(reference, np.ndarray) else reference
    total = len(index.reference if queries is None else queries)
    spans = [
        slice(start, min(start + _QUERIES_PER_TASK, total))
        for start in range(0, total, _QUERIES_PER_TASK)
    ]
    parts = map_tasks(_search_span, (index, queries, count), spans, label=label)
    rows = np.concatenate([part.rows for part in parts])
    return Neighbours(rows, np.concatenate([part.distances for part in parts]))


def search_bytes(rows: int, width: int, count: int, queries: int) -> int:
    """What a search in every thread adds to the memory of its reference and queries."""
    tiles = 4 * _TILE_QUERIES * _TILE_ROWS + 20 * min(_TILE_QUERIES, max(rows, queries)) * width
    found = 2 * 16 * queries * count
    return NUMBA_BYTES + index_bytes(rows, width) + found + capacity().threads * tiles


def index_bytes(rows: int, width: int, may_approximate: bool = False) -> int:
    """Besides the reference itself."""
    exact = rows * (4 * width + 8 + 24 * MOST_AXES)
    if not may_approximate or rows <= _MOST_EXACT_ROWS:
        return exact
    # Faiss's lists grow by doubling.
    return exact + FAISS_BYTES + 2 * rows * (4 * width + 8)


def _search_span(shared: tuple[Index, Array | None, int], span: slice) -> Neighbours:
    index, queries, count = shared
    if queries is None:
        return index.search(index.reference[span], count, np.arange(span.start, span.stop))
    return index.search(queries[span], count)


def _floats(values: Array) -> Array:
    return np.ascontiguousarray(values, FLOAT32 if values.dtype == FLOAT32 else float)


def _rounded(values: Array, centre: Array, unit: float) -> tuple[Array, Array]:
    rounded = np.empty(values.shape, FLOAT32)
    for start in range(0, len(values), _TILE_QUERIES):
        span = slice(start, start + _TILE_QUERIES)
        rounded[span] = (values[span] - centre) / unit
    return rounded, np.einsum("ij,ij->i", rounded, rounded, dtype=float) + _SMALLEST_NORM
