"""Locally linear embedding (Roweis and Saul, 2000) and tangent alignment (Zhang and Zha, 2004)."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import connected_components, laplacian

from dimpipe.arrays.core import Array, Matrix
from dimpipe.errors import JobError
from dimpipe.manifold.connectivity import edge_matrix, join_pieces
from dimpipe.manifold.eigensolver.smallest import (
    smallest_eigenpairs,
    smallest_singular_pairs,
    solver_bytes,
)
from dimpipe.manifold.embedding import Embedding, Layout, signed
from dimpipe.manifold.placing import Formula, weighted_mean
from dimpipe.neighbors.exact import Neighbours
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
    bent_by_outliers = True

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
        count = self._linked() + 1
        local = (24 if self.method == "standard" else 64) * count**2 + 120 * count
        return rows * local + solver_bytes(rows, self.checked().n_components)

    def _lay_out(self, points: Matrix, neighbours: Neighbours, stiffness: float) -> Layout:
        parameters, edges = self.checked(), edge_matrix(neighbours.rows)
        if parameters.method == "standard":
            # One link is a hinge. More would pinch together rows that their weights hold apart.
            joining = join_pieces(points, edges, links=1)
            weights = _barycentric(parameters.reg + stiffness, points, points, neighbours.rows)
            root = (
                eye_array(points.shape[0]) - edge_matrix(neighbours.rows, weights) + joining.springs
            )
            values, places = smallest_singular_pairs(root, parameters.n_components)
        else:
            joining = join_pieces(points, edges + edges.T, self._linked())
            matrix = _alignment(points, neighbours.rows, parameters.n_components) + joining.springs
            if stiffness:
                matrix += stiffness * laplacian(edges + edges.T)
            null = np.ones(points.shape[0])
            values, places = smallest_eigenpairs(matrix, null, parameters.n_components)
            self.reach_ = _REACH
        self.reconstruction_error_, self.stiffness_ = float(values.sum()), float(stiffness)
        return Layout(signed(_longest_first(places, edges + joining.links)), joining)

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
    weigh: partial[Array], places: Array, rows: Matrix, points: Matrix, near: Neighbours
) -> Array:
    return weighted_mean(weigh(rows, points, near.rows), places, near)


def _grams(rows: Matrix, points: Matrix, patches: Array) -> Array:
    """Of the steps from each row to its patch, scaled to a trace of 1."""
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
    centred = grams - grams.mean(axis=1, keepdims=True)
    centred -= centred.mean(axis=2, keepdims=True)
    values, vectors = np.linalg.eigh(centred)
    values, vectors = values[:, -count:], vectors[:, :, -count:]
    real = values > np.maximum(_FLAT * values[:, -1:], _FLAT**1.5)
    return np.where(real, values, 1), vectors * real[:, None]


def _tangential(count: int, reach: float, rows: Matrix, points: Matrix, patches: Array) -> Array:
    """The weights of the affine map from each patch's tangent plane, at the row's foot on it."""
    grams = _grams(rows, points, patches)
    values, vectors = _tangents(grams, count)
    feet = -np.einsum("ij,ijk->ik", grams.mean(axis=2), vectors) / values
    deviations = np.linalg.norm(feet, axis=1, keepdims=True) * patches.shape[1] ** 0.5
    feet /= np.maximum(deviations / reach, 1)
    return 1 / patches.shape[1] + np.einsum("ijk,ik->ij", vectors, feet)


def _alignment(points: Matrix, neighbours: Array, count: int) -> Matrix:
    """LTSA's matrix. As in scikit-learn, a row's patch is its neighbours, without itself.

    That leaves an outlier in no patch, and its own may span distant parts of the surface. So it
    has none, and follows its neighbours as a new row would.
    """
    size, inside = points.shape[0], _in_some_patch(neighbours)
    edges = edge_matrix(neighbours)
    overlaps = (edges[inside].T @ edges[inside])[inside][:, inside]
    if connected_components(overlaps)[0] > 1:
        # Such patches do not hold together. With their own rows, those of each piece do.
        return _misfit(points, np.column_stack([np.arange(size), neighbours]), count)
    weights = np.zeros(neighbours.shape)
    weights[~inside] = _tangential(count, _REACH, points[~inside], points, neighbours[~inside])
    following = csr_array(eye_array(size) - edge_matrix(neighbours, weights))[~inside]
    return _misfit(points, neighbours[inside], count) + following.T @ following


def _in_some_patch(neighbours: Array) -> Array:
    """The rows that are left once those that are nobody's neighbour have gone, again and again."""
    inside = np.ones(len(neighbours), bool)
    while True:
        wanted = np.bincount(neighbours[inside].ravel(), minlength=len(inside)) > 0
        if np.array_equal(wanted, inside):
            return inside
        inside = wanted


def _misfit(points: Matrix, patches: Array, count: int) -> Matrix:
    """The sum over patches of what is not an affine function of their tangent coordinates."""
    size, width = points.shape[0], patches.shape[1]
    vectors = _tangents(_grams(points[patches[:, 0]], points, patches), count)[1]
    affine = np.concatenate([np.full((len(patches), 1, width), width**-0.5), vectors.mT], axis=1)
    columns = np.broadcast_to(patches[:, None], affine.shape).ravel()
    starts = np.arange(0, affine.size + 1, width)
    stacked = csr_array((affine.ravel(), columns, starts), shape=(len(starts) - 1, size))
    memberships = np.bincount(patches.ravel(), minlength=size).astype(float)
    return csr_array(diags_array(memberships) - stacked.T @ stacked)


def _longest_first(places: Array, edges: Matrix) -> Array:
    """Turns the embedding so that its axes run from the longest in the data to the shortest.

    Every axis has unit length here, so a long one is one that changes little along an edge.
    """
    weights = edges + edges.T
    change = places.T @ (weights.sum(axis=1)[:, None] * places - weights @ places)
    return places @ np.linalg.eigh(change)[1]
