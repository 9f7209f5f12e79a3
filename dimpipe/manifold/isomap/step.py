"""Isomap on landmarks (Tenenbaum, de Silva and Langford, 2000; de Silva and Tenenbaum, 2003)."""

from functools import partial
from typing import Annotated

import numpy as np
from scipy.sparse.csgraph import dijkstra

from dimpipe.arrays.core import Array, DType, Matrix
from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks
from dimpipe.errors import JobError
from dimpipe.linalg.eigen import canonical_signs
from dimpipe.linalg.kernels.features import centered_eigenpairs
from dimpipe.manifold.connectivity import edge_matrix
from dimpipe.manifold.embedding import Embedding, EmbeddingChoices
from dimpipe.manifold.extension import Formula
from dimpipe.neighbors import Neighbors
from dimpipe.params import Count, doc
from dimpipe.stats.sampling import draw_rows
from dimpipe.units import first_few

_EXACT_ROWS, _LANDMARKS = 2000, 500
# So many sources fill the vector loop.
_SOURCES_PER_TASK = 64
# Sweeps go outwards from, and back to, each of this many landmarks.
_ROOTS = 4
# On a graph of fewer rows than this, a task is so brief that each thread gets several at once.
_FEW_ROWS = 2**13
# Geodesics are squared this many rows at a time, in the processor's cache.
_BAND = 64
# Residual variance is measured between this many landmarks and four times as many points.
_SCORED_LANDMARKS = 500


class Isomap(Embedding):
    """Keeps distances along the surface: shortest paths from landmarks, then classical scaling.

    One pass draws the rows. Memory grows as fitted rows x (columns + landmarks).
    """

    name = "isomap"
    factorizes = False
    dimensions = Embedding.dimensions | {
        "geodesics": ("point", "landmark"),
        "weights": ("landmark", "component"),
        "offsets": ("component",),
        "residual_variance": ("component",),
    }

    n_landmarks: Annotated[
        Count | None,
        doc("Rows from which paths are measured. By default all of up to 2,000 rows, or else 500."),
    ] = None

    def _landmark_count(self, rows: int) -> int:
        parameters = self.checked()
        default = rows if rows <= _EXACT_ROWS else max(_LANDMARKS, 4 * parameters.n_components)
        count = min(parameters.n_landmarks or default, rows)
        if count <= parameters.n_components < rows:
            raise JobError(f"{self.name}: n_landmarks should be more than n_components. Raise it.")
        return count

    def _method(self, rows: int) -> str:
        return f"shortest paths from {self._landmark_count(rows):,} landmarks"

    def _formula_bytes(self, rows: int) -> int:
        # Repeats may leave so few distinct rows that all are landmarks.
        few = min(rows, _EXACT_ROWS)
        return 8 * max(rows * self._landmark_count(rows), few * self._landmark_count(few))

    def _working_bytes(self, rows: int) -> int:
        sources = min(_SOURCES_PER_TASK * _tasks_at_once(rows), self._landmark_count(rows))
        paths = 8 * (sources + 3 * _ROOTS) * rows + 100 * rows * self._n_edges()
        square = 8 * max(self._landmark_count(rows), min(rows, _EXACT_ROWS)) ** 2
        return paths + self._formula_bytes(rows) + 3 * square

    def _embed(
        self, points: Matrix, neighbors: Neighbors, stiffness: float, choices: EmbeddingChoices
    ) -> Array:
        parameters, size = self.checked(), points.shape[0]
        edges = edge_matrix(neighbors.rows, np.maximum(neighbors.distances, np.finfo(float).tiny))
        edges = edges.maximum(edges.T)
        bridges = self._connect(points, edges, self._n_edges())
        seed = parameters.random_state or 0
        landmarks = draw_rows(size, self._landmark_count(size), seed)
        # Lengths in units of the longest edge, so that their squares suit float32 too.
        edges = edges.maximum(bridges.lengths)
        self.unit_ = float(edges.max())
        edges /= self.unit_
        self.geodesics_ = _geodesics(edges, landmarks, points.dtype)
        del edges

        between = self.geodesics_ if len(landmarks) == size else self.geodesics_[landmarks]
        products = np.square(between, dtype=float)
        products *= -0.5
        means = products.mean(axis=0)
        values, weights = centered_eigenpairs(products, parameters.n_components)
        padding = (0, parameters.n_components - len(values))
        self.eigenvalues_ = np.pad(values, padding) * self.unit_**2
        weights = np.pad(weights, ((0, 0), padding)) * self.unit_
        offsets, bands = means @ weights, np.array_split(self.geodesics_, -(-size // _BAND))
        squares = (np.square(band, dtype=float) for band in bands)
        embedding = np.vstack([_triangulated(band, weights, offsets) for band in squares])
        signs = canonical_signs(embedding.T)
        self.weights_, self.offsets_ = weights * signs, offsets * signs
        self.residual_variance_ = self._residual_variance(embedding, landmarks, seed)
        return embedding * signs

    def _residual_variance(self, embedding: Array, landmarks: Array, seed: int) -> Array:
        """1 - R² between geodesic and embedded distances, with 1, 2, ... components."""
        columns = draw_rows(len(landmarks), _SCORED_LANDMARKS, seed)
        rows = draw_rows(len(embedding), 4 * _SCORED_LANDMARKS, seed + 1)
        sums = np.zeros((embedding.shape[1], 3, 3))
        for band in np.array_split(rows, -(-len(rows) // _BAND)):
            pairs = band[:, None] != landmarks[columns]
            # For each pair: 1, its geodesic distance, and its embedded one.
            terms, squares = np.ones((3, np.count_nonzero(pairs))), 0.0
            terms[1] = self.geodesics_[np.ix_(band, columns)][pairs]
            for total, axis in zip(sums, embedding.T, strict=True):
                steps = (axis[band, None] - axis[landmarks[columns]]) / self.unit_
                squares = squares + np.square(steps[pairs])
                terms[2] = np.sqrt(squares)
                total += terms @ terms.T
        scatter = sums[:, 1:, 1:] - sums[:, 1:, :1] * sums[:, :1, 1:] / sums[:, :1, :1]
        spreads = scatter[:, 0, 0] * scatter[:, 1, 1]
        return np.maximum(1 - scatter[:, 0, 1] ** 2 / np.where(spreads > 0, spreads, np.inf), 0)

    def _formula(self) -> Formula:
        return partial(_by_paths, self.geodesics_, self.unit_, self.weights_, self.offsets_)

    def findings(self) -> list[str]:
        residuals = first_few(self.residual_variance_, "{:.2%}")
        return [*super().findings(), f"residual variance by dimension: {residuals}"]


def _geodesics(graph: Matrix, landmarks: Array, dtype: DType) -> Array:
    """Points x landmarks of path lengths. Only a few tasks' results are held at a time."""
    size = graph.shape[0]
    roots = landmarks[draw_rows(len(landmarks), _ROOTS, 0)]
    outwards = np.argsort(dijkstra(graph, indices=roots), axis=1).astype(np.uint32)
    orders = np.hstack([outwards, outwards[:, ::-1]]).reshape(-1, size)
    # Short unsigned indices keep more of the graph in the processor's cache.
    shared = graph.data, graph.indices.astype(np.uint32), graph.indptr, orders
    geodesics = np.empty((size, len(landmarks)), dtype)
    at_once = _SOURCES_PER_TASK * _tasks_at_once(size)
    for first in range(0, len(landmarks), at_once):
        sources = landmarks[first : first + at_once]
        tasks = np.split(sources, range(_SOURCES_PER_TASK, len(sources), _SOURCES_PER_TASK))
        parts = map_tasks(_paths, shared, tasks, label="paths")
        np.concatenate(parts, axis=1, out=geodesics[:, first : first + at_once])
        del parts
    return geodesics


def _tasks_at_once(rows: int) -> int:
    return max(_FEW_ROWS // rows, 1) * capacity().workers * capacity().threads


def _paths(shared: tuple[Array, ...], sources: Array) -> Array:
    from dimpipe.manifold.isomap.loops import shortest_paths

    return shortest_paths(*shared, sources)


def _triangulated(squares: Array, weights: Array, offsets: Array) -> Array:
    return -0.5 * (squares @ weights) - offsets


def _by_paths(
    geodesics: Array,
    unit: float,
    weights: Array,
    offsets: Array,
    rows: Matrix,
    points: Matrix,
    neighbors: Neighbors,
) -> Array:
    """Places new rows by their paths to the landmarks, through their neighbours."""
    from dimpipe.manifold.isomap.loops import squared_paths

    embedding, steps = [], (neighbors.distances / unit).astype(geodesics.dtype)
    buffer = np.empty((_BAND, geodesics.shape[1]))
    for top in range(0, len(steps), _BAND):
        band, squares = slice(top, top + _BAND), buffer[: len(steps) - top]
        squared_paths(geodesics, neighbors.rows[band], steps[band], squares)
        embedding.append(_triangulated(squares, weights, offsets))
    return np.vstack(embedding)
