"""Laplacian eigenmaps (Belkin and Niyogi, 2003), extended by Nyström's formula (Bengio, 2004)."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, diags_array, eye_array

from dimpipe.algorithms.neighbour_graph import edge_matrix, join_pieces
from dimpipe.algorithms.neighbours import Neighbours
from dimpipe.algorithms.smallest import smallest_eigenpairs, solver_bytes
from dimpipe.declare import Count, doc
from dimpipe.errors import JobError
from dimpipe.manifold.embedding import Embedding, Layout, signed
from dimpipe.manifold.placing import Formula, weighted_mean
from dimpipe.numerics.arrays import Array, Matrix

# An edge lighter than this holds nothing together.
_WEAKEST = 1e-4
# Nyström's formula divides by 1 - eigenvalue, which on a tiny graph can be near zero.
_LEAST_DAMPING = 0.1


class LaplacianEigenmaps(Embedding):
    """Keeps neighbours close: the smoothest functions on their graph.

    One pass draws the rows. Memory grows as fitted rows x columns, and with a sparse factorization.
    """

    name = "laplacian_eigenmaps"

    n_neighbors: Annotated[
        Count, Field(ge=2), doc("The rows in a neighbourhood, counting the row itself.")
    ] = 12
    weights: Annotated[
        Literal["connectivity", "heat"], doc("An edge weighs 1, or exp(-gamma distance²).")
    ] = "connectivity"
    gamma: Annotated[
        Annotated[float, Field(gt=0)] | None,
        doc("For heat weights. By default 1 / the median distance² to a last neighbour."),
    ] = None

    def _linked(self) -> int:
        return getattr(self, "n_neighbors_", self.checked().n_neighbors) - 1

    def _method(self, rows: int) -> str:
        if self.gamma is not None and self.weights != "heat":
            raise JobError(f'{self.name}: gamma needs "weights: heat". Add that, or remove gamma.')
        return f"the normalized Laplacian of {self.weights} weights"

    def _working_bytes(self, rows: int) -> int:
        return 200 * rows * self._linked() + solver_bytes(rows, self.checked().n_components)

    def _lay_out(self, points: Matrix, neighbours: Neighbours) -> Layout:
        parameters, squares = self.checked(), np.square(neighbours.distances)
        self.gamma_ = 0.0
        if parameters.weights == "heat":
            self.gamma_ = parameters.gamma or float(1 / np.median(squares[:, -1]))
        elif squares.shape[1] == len(squares) - 1:
            # With every row linked to every other, equal weights would say nothing about them.
            self.n_neighbors_ = max(len(squares) // 3, 2) + 1
        linked = np.s_[:, : self._linked()]
        edges = edge_matrix(neighbours.rows[linked], np.exp(-self.gamma_ * squares[linked]))
        edges = (edges + edges.T) / 2
        joining = join_pieces(points, (edges > _WEAKEST).astype(float), self._linked())
        edges = edges.maximum(joining.links)
        roots = np.sqrt(edges.sum(axis=1))
        scaling = diags_array(1 / roots)
        laplacian = csr_array(eye_array(len(roots)) - scaling @ edges @ scaling)
        self.eigenvalues_, vectors = smallest_eigenpairs(laplacian, roots, parameters.n_components)
        return Layout(signed(vectors / roots[:, None]), joining)

    def _formula(self) -> Formula:
        damping = np.maximum(1 - self.eigenvalues_, _LEAST_DAMPING)
        return partial(_by_neighbours, self.gamma_, self.embedding_[self.point_rows_] / damping)

    def findings(self) -> list[str]:
        heat = [f"heat weights with gamma {self.gamma_:.4g}"] * (self.gamma_ > 0)
        fewer = [f"neighbourhoods of {self._linked() + 1} rows, since n_neighbors covers them all"]
        return [*super().findings(), *heat, *fewer * hasattr(self, "n_neighbors_")]


def _by_neighbours(
    gamma: float, places: Array, rows: Matrix, points: Matrix, near: Neighbours
) -> Array:
    # Measured from the nearest, a remote row's weights do not all underflow.
    squares = np.square(near.distances)
    weights = np.exp(-gamma * (squares - squares[:, :1]))
    return weighted_mean(weights / weights.sum(axis=1, keepdims=True), places, near)
