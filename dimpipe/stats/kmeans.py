"""Lloyd's k-means on rows that are in memory, dense or CSR."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, Matrix, row_range
from dimpipe.arrays.points import about, central_point, products, squared_lengths, transposed
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.stats.sampling import draw_rows

BAND_CELLS = 2**21
"""Distances from rows to centres are held this many at a time."""


@dataclass(frozen=True, eq=False)
class Clusters:
    centres: Matrix
    """The mean of each cluster; an empty one keeps the centre that it had."""
    labels: Array


def kmeans(
    rows: Matrix, count: int, seed: int, iterations: int = 100, start: Array | None = None
) -> Clusters:
    """Cluster float rows, until no label changes or the iterations are used up.

    The first centres are the rows at the positions `start`, by default a uniform draw.
    """
    start = draw_rows(rows.shape[0], count, seed) if start is None else start
    origin = central_point(rows)
    shifted = about(rows, origin, rows.dtype)
    if rows.dtype == FLOAT32 and not _suit_float32(shifted):
        shifted = about(rows, origin, FLOAT64)
    centres, labels = shifted[start], np.full(rows.shape[0], -1)
    for _ in range(iterations):
        previous, labels = labels, nearest_centres(shifted, centres)
        if np.array_equal(labels, previous):
            break
        centres = _means(shifted, labels, centres)
    return Clusters(about(centres, -origin, rows.dtype), labels)


def nearest_centres(rows: Matrix, centres: Matrix) -> Array:
    """The number of each row's nearest centre. Both should lie about the origin."""
    total, count = rows.shape[0], centres.shape[0]
    columns, halves = transposed(centres), squared_lengths(centres) / 2
    band = np.empty((min(max(BAND_CELLS // count, 1), total), count), rows.dtype)
    labels = np.empty(total, np.intp)
    for top in range(0, total, len(band)):
        bottom = min(top + len(band), total)
        closeness = products(row_range(rows, top, bottom), columns, band[: bottom - top])
        closeness -= halves
        labels[top:bottom] = closeness.argmax(axis=1)
    return labels


def _means(rows: Matrix, labels: Array, centres: Matrix) -> Matrix:
    sizes = np.bincount(labels, minlength=centres.shape[0])
    shares = (1 / sizes[labels]).astype(rows.dtype)
    places = (labels, np.arange(len(labels)))
    means = scipy.sparse.csr_array((shares, places), shape=(len(sizes), len(labels))) @ rows
    if sizes.all():
        return means
    return means + scipy.sparse.diags_array((sizes == 0).astype(rows.dtype)) @ centres


def _suit_float32(rows: Matrix) -> bool:
    with np.errstate(over="ignore"):
        squares = squared_lengths(rows)
    return bool(squares.any()) and squares_suit_float32(squares.astype(FLOAT64))
