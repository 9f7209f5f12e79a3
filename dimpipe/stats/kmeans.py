"""Lloyd's k-means on rows that are in memory, dense or CSR."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, Matrix, row_range
from dimpipe.arrays.points import about, central_point, products, squared_lengths, transposed
from dimpipe.arrays.ranges import squares_suit_float32

BAND_CELLS = 2**21
"""Distances from rows to centres are held this many at a time."""


@dataclass(frozen=True, eq=False)
class Clusters:
    centers: Matrix
    """The mean of each cluster; an empty one keeps the centre that it had."""
    labels: Array


def kmeans(rows: Matrix, start: Array, max_iter: int = 100) -> Clusters:
    """Cluster float rows until no label changes, with the rows at `start` as the first centres."""
    origin = central_point(rows)
    shifted = about(rows, origin, rows.dtype)
    if rows.dtype == FLOAT32 and not _suit_float32(shifted):
        shifted = about(rows, origin, FLOAT64)
    centers, labels = shifted[start], np.full(rows.shape[0], -1)
    for _ in range(max_iter):
        previous, labels = labels, nearest_centers(shifted, centers)
        if np.array_equal(labels, previous):
            break
        centers = _means(shifted, labels, centers)
    return Clusters(about(centers, -origin, rows.dtype), labels)


def kmeans_plusplus(rows: Array, n_clusters: int, seed: int) -> Array:
    """The positions of the first centres, by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    random, norms = np.random.default_rng(seed), squared_lengths(rows)
    nearest, chosen = np.full(len(rows), np.inf), []
    candidates = random.integers(len(rows), size=1)
    for _ in range(n_clusters):
        distances = norms[candidates, None] - 2 * rows[candidates] @ rows.T + norms
        np.clip(distances, 0, nearest, out=distances)
        best = distances.sum(axis=1).argmin()
        chosen.append(candidates[best])
        nearest = distances[best]
        totals = np.cumsum(nearest)
        draws = random.random(2 + int(np.log(n_clusters)))
        candidates = np.searchsorted(totals, draws * totals[-1])
    return np.array(chosen)


def nearest_centers(rows: Matrix, centers: Matrix) -> Array:
    """The number of each row's nearest centre. Both should be centred, for precision."""
    total, count = rows.shape[0], centers.shape[0]
    columns, halves = transposed(centers), squared_lengths(centers) / 2
    band = np.empty((min(max(BAND_CELLS // count, 1), total), count), rows.dtype)
    labels = np.empty(total, np.intp)
    for top in range(0, total, len(band)):
        bottom = min(top + len(band), total)
        closeness = products(row_range(rows, top, bottom), columns, band[: bottom - top])
        closeness -= halves
        labels[top:bottom] = closeness.argmax(axis=1)
    return labels


def _means(rows: Matrix, labels: Array, centers: Matrix) -> Matrix:
    sizes = np.bincount(labels, minlength=centers.shape[0])
    shares = (1 / sizes[labels]).astype(rows.dtype)
    cells = (labels, np.arange(len(labels)))
    means = scipy.sparse.csr_array((shares, cells), shape=(len(sizes), len(labels))) @ rows
    if sizes.all():
        return means
    return means + scipy.sparse.diags_array((sizes == 0).astype(rows.dtype)) @ centers


def _suit_float32(rows: Matrix) -> bool:
    with np.errstate(over="ignore"):
        squares = squared_lengths(rows)
    return bool(squares.any()) and squares_suit_float32(squares.astype(FLOAT64))
