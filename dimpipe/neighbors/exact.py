"""Nearest neighbours by Euclidean distance. Of tied neighbours, the lower row comes first.

Tiles of float32 products, by BLAS, rule out nearly every row; or a tree does, if the rows spread
along few axes. Those left in doubt are measured in float64, so the answer does not depend on which
it was, nor on tiles, threads or BLAS.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, roundoff
from dimpipe.arrays.points import squared_lengths
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.neighbors.tree import MOST_AXES, ProjectedTree, candidate_count

# A tile of products is 4 MB: it is still in the processor's cache when it is scanned.
_TILE_QUERIES = 512
_TILE_ROWS = 2048
# Keeps the bounds true for values whose float32 products underflow.
_SMALLEST_NORM = 1e-25
# Rows of a size within this factor of 1, with at most this share of their squares in the mean,
# give bounds that are nearly as tight as if they were centred and scaled.
_PLAIN_UNIT, _PLAIN_MEAN_SHARE = 1e6, 0.7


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
        if _needs_no_rounding(reference, centre, unit):
            centre, unit, rounded, norms = 0 * centre, 1.0, reference, _norms(reference)
        else:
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

    def round(self, queries: Array) -> Array:
        """As `rounded` is to the reference."""
        return _rounded(queries, self.centre, self.unit)[0]

    def least_norms(self) -> Array:
        """Two of these, less twice their rows' product, are never over the squared distance."""
        return self.norms * (1 - self.error) - 2 * _SMALLEST_NORM

    @property
    def error(self) -> float:
        """What rounding can add to a squared distance by products, for each unit of the norms."""
        return 2 * (self.reference.shape[1] + 8) * roundoff(FLOAT32)

    def among(
        self, candidates: Array, reach: Array | float, queries: Array, count: int, own: Array
    ) -> Neighbours:
        """The nearest candidates; or of all rows, for a query with too few of them within reach."""
        from dimpipe.neighbors.loops import choose_among

        rows = np.full((len(queries), count), len(self.reference))
        distances = np.full(rows.shape, np.inf)
        choose_among(candidates, _floats(queries), self.reference, own, distances, rows)
        np.sqrt(distances, out=distances)
        if len(doubtful := np.flatnonzero(~(distances[:, -1] < reach))):
            scanned = self._scan(queries[doubtful], count, own[doubtful])
            rows[doubtful], distances[doubtful] = scanned.rows, scanned.distances
        return Neighbours(rows, distances)

    def _scan(self, queries: Array, count: int, own: Array) -> Neighbours:
        from dimpipe.neighbors.loops import refine

        height = len(self.reference)
        rows = np.full((len(queries), count), height)
        squares = np.full(rows.shape, np.inf)
        buffer = np.empty(min(len(queries), _TILE_QUERIES) * min(height, _TILE_ROWS), FLOAT32)
        for start in range(0, len(queries), _TILE_QUERIES):
            span = slice(start, start + _TILE_QUERIES)
            exact = _floats(queries[span])
            rounded, norms = _rounded(exact, self.centre, self.unit)
            found = np.full((len(exact), count), np.inf), squares[span], rows[span]
            for first in range(0, height, _TILE_ROWS):
                tile = slice(first, first + _TILE_ROWS)
                shape = len(exact), len(self.norms[tile])
                values = buffer[: shape[0] * shape[1]].reshape(shape)
                np.matmul(rounded, self.rounded[tile].T, out=values)
                bounding = values, norms, self.norms[tile], self.error
                refine(*bounding, first, exact, self.reference, own[span], *found)
        return Neighbours(rows, np.sqrt(squares, out=squares))


def search_bytes(rows: int, width: int, count: int, queries: int) -> int:
    """What a search in every thread adds to the memory of its reference and queries."""
    tiles = 4 * _TILE_QUERIES * _TILE_ROWS + 20 * min(_TILE_QUERIES, max(rows, queries)) * width
    found = 2 * 16 * queries * count
    return NUMBA_BYTES + index_bytes(rows, width) + found + capacity().threads * tiles


def index_bytes(rows: int, width: int) -> int:
    """Besides the reference itself."""
    return rows * (4 * width + 8 + 24 * MOST_AXES)


def _floats(values: Array) -> Array:
    return np.ascontiguousarray(values, FLOAT32 if values.dtype == FLOAT32 else float)


def _rounded(values: Array, centre: Array, unit: float) -> tuple[Array, Array]:
    rounded = np.empty(values.shape, FLOAT32)
    for start in range(0, len(values), _TILE_QUERIES):
        span = slice(start, start + _TILE_QUERIES)
        rounded[span] = (values[span] - centre) / unit
    return rounded, _norms(rounded)


def _norms(rounded: Array) -> Array:
    return squared_lengths(rounded, FLOAT64) + _SMALLEST_NORM


def _needs_no_rounding(reference: Array, centre: Array, unit: float) -> bool:
    """Whether the rows can be multiplied as they are, which spares a copy."""
    if reference.dtype != FLOAT32 or not 1 / _PLAIN_UNIT < unit < _PLAIN_UNIT:
        return False
    squares = squared_lengths(reference).mean(dtype=float)
    return bool(centre @ centre < _PLAIN_MEAN_SHARE * squares < np.inf)
