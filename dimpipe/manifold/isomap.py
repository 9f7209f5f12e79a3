"""Isomap on landmarks (Tenenbaum, de Silva and Langford, 2000; de Silva and Tenenbaum, 2003)."""

from functools import partial
from typing import Annotated

import numpy as np
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from dimpipe.algorithms.neighbour_graph import edge_matrix, join_pieces
from dimpipe.algorithms.neighbours import Neighbours
from dimpipe.algorithms.sampling import draw_rows
from dimpipe.core.engine import capacity
from dimpipe.core.passes import map_tasks
from dimpipe.declare import Count, doc
from dimpipe.errors import JobError
from dimpipe.manifold.embedding import Embedding, Formula, Layout
from dimpipe.numerics.arrays import Array, Matrix
from dimpipe.numerics.eigen import canonical_signs
from dimpipe.numerics.features import centred_eigenpairs

_EXACT_ROWS, _LANDMARKS = 2000, 500
_SOURCES_PER_TASK = 16
# Geodesics are squared this many rows at a time, in the processor's cache.
_BAND = 64
# Residual variance is measured between this many landmarks and four times as many points.
_JUDGED_LANDMARKS = 500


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
        paths = 16 * _SOURCES_PER_TASK * rows * capacity().threads + 100 * rows * self._linked()
        square = 8 * max(self._landmark_count(rows), min(rows, _EXACT_ROWS)) ** 2
        return paths + self._formula_bytes(rows) + max(self._formula_bytes(rows), 3 * square)

    def _lay_out(self, points: Array, neighbours: Neighbours) -> Layout:
        parameters = self.checked()
        edges = edge_matrix(neighbours.rows, np.maximum(neighbours.distances, np.finfo(float).tiny))
        edges = edges.maximum(edges.T)
        joining = join_pieces(points, edges, self._linked())
        seed = parameters.random_state or 0
        landmarks = draw_rows(len(points), self._landmark_count(len(points)), seed)
        # Lengths in units of the longest edge, so that their squares suit float32 too.
        graph = edges.maximum(joining.lengths)
        self.unit_ = float(graph.max())
        tasks = np.array_split(landmarks, -(-len(landmarks) // _SOURCES_PER_TASK))
        paths = partial(_path_lengths, points.dtype)
        self.geodesics_ = np.hstack(map_tasks(paths, graph / self.unit_, tasks, label="paths"))

        products = -0.5 * np.square(self.geodesics_[landmarks], dtype=float)
        means = products.mean(axis=0)
        values, weights = centred_eigenpairs(products, parameters.n_components)
        padding = (0, parameters.n_components - len(values))
        self.eigenvalues_ = np.pad(values, padding) * self.unit_**2
        weights = np.pad(weights, ((0, 0), padding)) * self.unit_
        bands = np.array_split(self.geodesics_, -(-len(points) // _BAND))
        places = np.vstack([_triangulated(band, weights, means @ weights) for band in bands])
        signs = canonical_signs(places.T)
        self.weights_, self.offsets_ = weights * signs, means @ weights * signs
        self.residual_variance_ = self._residual_variance(places, landmarks, seed)
        return Layout(places * signs, joining)

    def _residual_variance(self, places: Array, landmarks: Array, seed: int) -> Array:
        """1 - R² between geodesic and embedded distances, with 1, 2, ... components."""
        columns = draw_rows(len(landmarks), _JUDGED_LANDMARKS, seed)
        rows = draw_rows(len(places), 4 * _JUDGED_LANDMARKS, seed + 1)
        pairs = rows[:, None] != landmarks[columns]
        geodesics = self.geodesics_[np.ix_(rows, columns)][pairs]
        squares, residuals = np.zeros(len(geodesics)), []
        for axis in places.T[:, :, None] / self.unit_:
            squares += cdist(axis[rows], axis[landmarks[columns]], "sqeuclidean")[pairs]
            covariance = np.cov(geodesics, np.sqrt(squares))
            residuals.append(1 - covariance[0, 1] ** 2 / (covariance.diagonal().prod() or 1))
        return np.maximum(residuals, 0)

    def _formula(self) -> Formula:
        return partial(_by_paths, self.geodesics_, self.unit_, self.weights_, self.offsets_)

    def findings(self) -> list[str]:
        residuals = ", ".join(f"{value:.2%}" for value in self.residual_variance_[:8])
        more = ", ..." * (len(self.residual_variance_) > 8)
        return [*super().findings(), f"residual variance by dimension: {residuals}{more}"]


def _path_lengths(dtype: np.dtype, graph: Matrix, sources: Array) -> Array:
    return np.ascontiguousarray(dijkstra(graph, indices=sources).T, dtype)


def _triangulated(geodesics: Array, weights: Array, offsets: Array) -> Array:
    return -0.5 * (np.square(geodesics, dtype=float) @ weights) - offsets


def _by_paths(
    geodesics: Array,
    unit: float,
    weights: Array,
    offsets: Array,
    rows: Array,
    points: Array,
    near: Neighbours,
) -> Array:
    """A new row's path to a landmark goes through whichever neighbour makes it shortest."""
    places, steps = [], (near.distances / unit).astype(geodesics.dtype)
    for top in range(0, len(rows), _BAND):
        through, first = near.rows[top : top + _BAND].T, steps[top : top + _BAND].T
        shortest = np.full((through.shape[1], geodesics.shape[1]), np.inf, geodesics.dtype)
        for neighbour, step in zip(through, first, strict=True):
            onward = geodesics[neighbour]
            onward += step[:, None]
            np.minimum(shortest, onward, out=shortest)
        places.append(_triangulated(shortest, weights, offsets))
    return np.vstack(places)
