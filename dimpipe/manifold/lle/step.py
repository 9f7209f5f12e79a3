"""Locally linear embedding (Roweis and Saul, 2000) and tangent alignment (Zhang and Zha, 2004)."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import connected_components, laplacian

from dimpipe.arrays.core import Array, Matrix
from dimpipe.errors import JobError
from dimpipe.manifold.connectivity import edge_matrix
from dimpipe.manifold.eigensolver import smallest_eigenpairs, smallest_singular_pairs, solver_bytes
from dimpipe.manifold.embedding import Embedding, EmbeddingChoices, with_canonical_signs
from dimpipe.manifold.extension import Formula, weighted_mean
from dimpipe.neighbors import Neighbors
from dimpipe.params import doc

# A local direction with less than this share of the variance is only rounding.
_FLAT = 1e-10
# A tangent plane is followed no further than this many of its patch's standard deviations.
_REACH = 10.0


class LLE(Embedding):
    """Keeps each row's place among its neighbours, or with ltsa each neighbourhood's flat shape.

    One pass draws the rows. Memory grows as fitted rows x columns, and with a sparse factorization.
    """

    name = "lle"
    sensitive_to_outliers = True

    method: Annotated[
        Literal["standard", "ltsa"], doc("ltsa is local tangent space alignment.")
    ] = "standard"
    reg: Annotated[
        float, Field(gt=0), doc("Steadies the standard method's weights; a share of local spread.")
    ] = 1e-3

    def _method(self, rows: int) -> str:
        parameters = self.checked()
        if parameters.method == "standard":
            return "locally linear weights"
        if parameters.n_neighbors < parameters.n_components + 2:
            raise JobError(
                f"{self.name}: ltsa needs at least n_components + 2 neighbours. "
                f'Set "n_neighbors: {parameters.n_components + 2}" or more.'
            )
        return "local tangent space alignment"

    def _working_bytes(self, rows: int) -> int:
        count = self._n_edges() + 1
        local = (24 if self.method == "standard" else 64) * count**2 + 120 * count
        return rows * local + solver_bytes(rows, self.checked().n_components)

    def _embed(
        self, points: Matrix, neighbors: Neighbors, stiffness: float, choices: EmbeddingChoices
    ) -> Array:
        parameters, edges = self.checked(), edge_matrix(neighbors.rows)
        if parameters.method == "standard":
            # More than one bridge would pull together rows that their weights hold apart.
            bridges = self._connect(points, edges, n_bridges=1)
            weights = _barycentric(parameters.reg + stiffness, points, points, neighbors.rows)
            root = (
                eye_array(points.shape[0])
                - edge_matrix(neighbors.rows, weights)
                + bridges.laplacian
            )
            values, embedding = smallest_singular_pairs(
                root, parameters.n_components, choices.check_factors
            )
        else:
            bridges = self._connect(points, edges + edges.T, self._n_edges())
            matrix = _alignment(points, neighbors.rows, parameters.n_components) + bridges.laplacian
            if stiffness:
                matrix += stiffness * laplacian(edges + edges.T)
            null = np.ones(points.shape[0])
            values, embedding = smallest_eigenpairs(
                matrix, null, parameters.n_components, choices.check_factors
            )
            self.reach_ = _REACH
        self.reconstruction_error_, self.stiffness_ = float(values.sum()), float(stiffness)
        return with_canonical_signs(_longest_first(embedding, edges + bridges.adjacency))

    def _formula(self) -> Formula:
        parameters = self.checked()
        weigh = partial(_barycentric, parameters.reg)
        if parameters.method == "ltsa":
            weigh = partial(_tangential, parameters.n_components, getattr(self, "reach_", np.inf))
        return partial(_combined, weigh, self.embedding_[self.point_rows_])

    def findings(self) -> list[str]:
        findings = super().findings()
        if stiffness := getattr(self, "stiffness_", 0):
            findings.append(f"neighbours held together with a stiffness of {stiffness:g}")
        return findings


def _combined(
    weigh: partial[Array], embedding: Array, rows: Matrix, points: Matrix, neighbors: Neighbors
) -> Array:
    return weighted_mean(weigh(rows, points, neighbors.rows), embedding, neighbors)


def _grams(rows: Matrix, points: Matrix, patches: Array) -> Array:
    """Each row's Gram matrix of differences to its patch (its neighbours), with a trace of 1."""
    from dimpipe.manifold.lle.loops import local_grams

    grams = local_grams(rows, points, patches)
    grams /= np.maximum(np.trace(grams, axis1=1, axis2=2), np.finfo(float).tiny)[:, None, None]
    return grams


def _barycentric(reg: float, rows: Matrix, points: Matrix, patches: Array) -> Array:
    """The weights, summing to 1, with which each row's patch best rebuilds it."""
    grams = _grams(rows, points, patches)
    grams += reg * np.eye(patches.shape[1])
    weights = np.linalg.solve(grams, np.ones(patches.shape[1]))
    return weights / weights.sum(axis=1, keepdims=True)


def _tangents(grams: Array, count: int) -> tuple[Array, Array]:
    """Each patch's leading principal components: their sums of squares, and unit scores."""
    centered = grams - grams.mean(axis=1, keepdims=True)
    centered -= centered.mean(axis=2, keepdims=True)
    values, vectors = np.linalg.eigh(centered)
    values, vectors = values[:, -count:], vectors[:, :, -count:]
    real = values > np.maximum(_FLAT * values[:, -1:], _FLAT**1.5)
    return np.where(real, values, 1), vectors * real[:, None]


def _tangential(count: int, reach: float, rows: Matrix, points: Matrix, patches: Array) -> Array:
    """The weights of the affine map from each patch's tangent plane, at the row's projection."""
    grams = _grams(rows, points, patches)
    values, vectors = _tangents(grams, count)
    feet = -np.einsum("ij,ijk->ik", grams.mean(axis=2), vectors) / values
    deviations = np.linalg.norm(feet, axis=1, keepdims=True) * patches.shape[1] ** 0.5
    feet /= np.maximum(deviations / reach, 1)
    return 1 / patches.shape[1] + np.einsum("ijk,ik->ij", vectors, feet)


def _alignment(points: Matrix, neighbors: Array, count: int) -> Matrix:
    """LTSA's matrix. As in scikit-learn, a row's patch is its neighbours, without itself.

    That leaves an outlier in no patch, and its own may span distant parts of the surface. So it
    has none, and follows its neighbours as a new row would.
    """
    size, inside = points.shape[0], _in_some_patch(neighbors)
    edges = edge_matrix(neighbors)
    overlaps = (edges[inside].T @ edges[inside])[inside][:, inside]
    if connected_components(overlaps)[0] > 1:
        # The patches do not all overlap. They do, in a connected graph, if each has its own row.
        return _alignment_error(points, np.column_stack([np.arange(size), neighbors]), count)
    weights = np.zeros(neighbors.shape)
    weights[~inside] = _tangential(count, _REACH, points[~inside], points, neighbors[~inside])
    following = csr_array(eye_array(size) - edge_matrix(neighbors, weights))[~inside]
    return _alignment_error(points, neighbors[inside], count) + following.T @ following


def _in_some_patch(neighbors: Array) -> Array:
    """A mask of the rows left after repeatedly removing those that are no row's neighbour."""
    inside = np.ones(len(neighbors), bool)
    while True:
        wanted = np.bincount(neighbors[inside].ravel(), minlength=len(inside)) > 0
        if np.array_equal(wanted, inside):
            return inside
        inside = wanted


def _alignment_error(points: Matrix, patches: Array, count: int) -> Matrix:
    """The sum over patches of what is not an affine function of their tangent coordinates."""
    size, width = points.shape[0], patches.shape[1]
    vectors = _tangents(_grams(points[patches[:, 0]], points, patches), count)[1]
    affine = np.concatenate([np.full((len(patches), 1, width), width**-0.5), vectors.mT], axis=1)
    columns = np.broadcast_to(patches[:, None], affine.shape).ravel()
    starts = np.arange(0, affine.size + 1, width)
    stacked = csr_array((affine.ravel(), columns, starts), shape=(len(starts) - 1, size))
    memberships = np.bincount(patches.ravel(), minlength=size).astype(float)
    return csr_array(diags_array(memberships) - stacked.T @ stacked)


def _longest_first(embedding: Array, edges: Matrix) -> Array:
    """Turns the embedding so that its axes run from the longest in the data to the shortest.

    Every axis has unit length here, so a long one is one that changes little along an edge.
    """
    weights = edges + edges.T
    change = embedding.T @ (weights.sum(axis=1)[:, None] * embedding - weights @ embedding)
    return embedding @ np.linalg.eigh(change)[1]
