"""Laplacian eigenmaps (Belkin and Niyogi, 2003), extended by Nyström's formula (Bengio, 2004)."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, diags_array, eye_array

from dimpipe.arrays.core import Array, Matrix
from dimpipe.errors import JobError
from dimpipe.manifold.connectivity import edge_matrix
from dimpipe.manifold.eigensolver import smallest_eigenpairs, solver_bytes
from dimpipe.manifold.embedding import Embedding, EmbeddingChoices, with_canonical_signs
from dimpipe.manifold.extension import Formula, weighted_mean
from dimpipe.neighbors import Neighbors
from dimpipe.params import Count, doc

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
        doc(
            "For heat weights. By default each row has its own: 1 / its last neighbour's distance²."
        ),
    ] = None

    def _n_edges(self) -> int:
        return getattr(self, "n_neighbors_", self.checked().n_neighbors) - 1

    def _method(self, rows: int) -> str:
        if self.gamma is not None and self.weights != "heat":
            raise JobError(f'{self.name}: gamma needs "weights: heat". Add that, or remove gamma.')
        return f"the normalized Laplacian of {self.weights} weights"

    def _working_bytes(self, rows: int) -> int:
        return 200 * rows * self._n_edges() + solver_bytes(rows, self.checked().n_components)

    def _embed(
        self, points: Matrix, neighbors: Neighbors, stiffness: float, choices: EmbeddingChoices
    ) -> Array:
        parameters, distances = self.checked(), neighbors.distances
        self.gamma_ = parameters.gamma or 0.0
        if parameters.weights != "heat" and distances.shape[1] == len(distances) - 1:
            # With every row linked to every other, equal weights would say nothing about them.
            self.n_neighbors_ = max(len(distances) // 3, 2) + 1
        nearest = np.s_[:, : self._n_edges()]
        exponents = _exponents(parameters.weights, self.gamma_, distances[nearest])
        edges = edge_matrix(neighbors.rows[nearest], np.exp(-exponents))
        edges = (edges + edges.T) / 2
        bridges = self._connect(points, (edges > _WEAKEST).astype(float), self._n_edges())
        edges = edges.maximum(bridges.adjacency)
        roots = np.sqrt(edges.sum(axis=1))
        scaling = diags_array(1 / roots)
        laplacian = csr_array(eye_array(len(roots)) - scaling @ edges @ scaling)
        self.eigenvalues_, vectors = smallest_eigenpairs(
            laplacian, roots, parameters.n_components, choices.check_factors
        )
        return with_canonical_signs(vectors / roots[:, None])

    def _formula(self) -> Formula:
        damping = np.maximum(1 - self.eigenvalues_, _LEAST_DAMPING)
        exponents = partial(_exponents, self.checked().weights, self.gamma_)
        return partial(_nystrom, exponents, self.embedding_[self.point_rows_] / damping)

    def _collapse_remedy(self) -> str:
        return "Lower gamma, or remove it." if self.gamma_ else super()._collapse_remedy()

    def findings(self) -> list[str]:
        findings = super().findings()
        if self.weights == "heat":
            width = f"gamma {self.gamma_:.4g}" if self.gamma_ else "a bandwidth for each row"
            findings.append(f"heat weights with {width}")
        if hasattr(self, "n_neighbors_"):
            findings.append(
                f"neighbourhoods of {self.n_neighbors_} rows, since n_neighbors covers them all"
            )
        return findings


def _exponents(weights: str, gamma: float, distances: Array) -> Array:
    """An edge weighs exp(-exponent). Without a gamma, a row's bandwidth is its longest edge."""
    if weights == "heat" and not gamma:
        return np.square(distances / np.maximum(distances[:, -1:], np.finfo(float).tiny))
    return gamma * np.square(distances)


def _nystrom(
    exponents_of: partial[Array],
    embedding: Array,
    rows: Matrix,
    points: Matrix,
    neighbors: Neighbors,
) -> Array:
    # Exponents are taken relative to the nearest neighbour's, or all the weights could underflow.
    exponents = exponents_of(neighbors.distances)
    weights = np.exp(exponents[:, :1] - exponents)
    return weighted_mean(weights / weights.sum(axis=1, keepdims=True), embedding, neighbors)
