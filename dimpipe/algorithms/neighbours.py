"""Exact nearest neighbours by Euclidean distance. Of tied neighbours, the lower row comes first.

Tiles of float32 products, by BLAS, rule out nearly every row. The few that their rounding leaves
in doubt are measured in float64, so the answer does not depend on tiles, threads or BLAS.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.core.budget import NUMBA_BYTES
from dimpipe.core.engine import capacity
from dimpipe.core.passes import map_tasks
from dimpipe.numerics.arrays import FLOAT32, Array, roundoff

# A tile of products is 4 MB: it is still in the processor's cache when it is scanned.
_TILE_QUERIES = 512
_TILE_ROWS = 2048
_QUERIES_PER_TASK = 2 * _TILE_QUERIES
# Keeps the bounds true for values whose float32 products underflow.
_SMALLEST_NORM = 1e-25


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

    @classmethod
    def of(cls, reference: Array) -> Self:
        reference = _floats(reference)
        centre = reference.mean(axis=0, dtype=float)
        unit = float(np.max(reference.max(axis=0).astype(float) - reference.min(axis=0))) or 1.0
        return cls(reference, centre, unit, *_rounded(reference, centre, unit))

    def search(self, queries: Array, count: int, own: Array | None = None) -> Neighbours:
        """`own` gives for each query a row that is not its neighbour, such as itself, or -1."""
        from dimpipe.numerics.nearest import refine

        height, width = self.reference.shape
        own = np.full(len(queries), -1) if own is None else own
        assert 0 < count <= height - (own >= 0).any()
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


def nearest_neighbours(
    reference: Array, count: int, queries: Array | None = None, *, label: str = "neighbours"
) -> Neighbours:
    """Search in parallel. Without `queries`: each row's neighbours among the other rows."""
    total = len(reference if queries is None else queries)
    spans = [
        slice(start, min(start + _QUERIES_PER_TASK, total))
        for start in range(0, total, _QUERIES_PER_TASK)
    ]
    parts = map_tasks(_search_span, (ExactIndex.of(reference), queries, count), spans, label=label)
    rows = np.concatenate([part.rows for part in parts])
    return Neighbours(rows, np.concatenate([part.distances for part in parts]))


def search_bytes(rows: int, width: int, count: int, queries: int) -> int:
    """What a search in every thread adds to the memory of its reference and queries."""
    tiles = 4 * _TILE_QUERIES * _TILE_ROWS + 20 * min(_TILE_QUERIES, max(rows, queries)) * width
    found = 2 * 16 * queries * count
    return NUMBA_BYTES + rows * (4 * width + 8) + found + capacity().threads * tiles


def _search_span(shared: tuple[ExactIndex, Array | None, int], span: slice) -> Neighbours:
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
