"""Finds the axes of an embedding that a few rows have taken over, leaving the rest in a heap."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from dimpipe.arrays.core import Array
from dimpipe.manifold.connectivity import edge_matrix
from dimpipe.neighbors import Neighbors

# The span of an axis is that of its middle 90% of rows, in standard deviations: 3.3 if normal.
NARROW, COLLAPSED = 2.0, 1.0
"""A fit with a span under the first is tried again; one that ends under the second is refused."""

# With fewer rows, the outer 5% are no more than a handful in any case.
_MIN_ROWS = 100
# Late axes, and those far shorter than the longest, may rightly describe a few rows.
_CHECKED_AXES, _SHORTEST = 5, 0.05
# Rows this many standard deviations out are a cluster if this share of their links stay among them.
_FAR, _CLOSED = 2, 0.9
# A connected component with less than this share of the rows is a small cluster too.
_SMALL_SHARE = 0.1
# A row this many spans from the median is remote: five standard deviations, if normal.
_REMOTE = 1.5
# A row is isolated if its last neighbour is this many times as far as its neighbours' own are.
_ISOLATED = 8


def narrow_axes(embedding: Array, neighbors: Neighbors, least_span: float) -> list[int]:
    """The axes with less than this span, but for those that set a small cluster apart."""
    if len(embedding) < _MIN_ROWS:
        return []
    spreads, narrow = embedding.std(axis=0), []
    for number, axis in enumerate(embedding.T[:_CHECKED_AXES]):
        spread = spreads[number]
        if spread <= _SHORTEST * spreads.max() or _width(axis) >= least_span * spread:
            continue
        if not _shows_a_cluster((axis - np.median(axis)) / spread, neighbors):
            narrow.append(number)
    return narrow


def remote_rows(embedding: Array, neighbors: Neighbors) -> Array:
    """Which rows lie far from the rest on any of these axes, except in small clusters."""
    offsets = np.abs(embedding - np.median(embedding, axis=0))
    labels, sizes = _connected_components(neighbors)
    well_connected = sizes[labels] >= _SMALL_SHARE * len(labels)
    return (offsets > _REMOTE * _width(embedding)).any(axis=1) & well_connected


def isolated_rows(neighbors: Neighbors) -> Array:
    """Which rows have a far wider neighbourhood than their neighbours do, if only a few have."""
    last_distances = neighbors.distances[:, -1]
    isolated = last_distances > _ISOLATED * np.median(last_distances[neighbors.rows], axis=1)
    if len(isolated) < _MIN_ROWS or isolated.mean() >= _SMALL_SHARE:
        return np.zeros_like(isolated)
    return isolated


def _shows_a_cluster(scores: Array, neighbors: Neighbors) -> bool:
    far = np.abs(scores) > _FAR
    if far.any() and far[neighbors.rows[far]].mean() >= _CLOSED:
        return True
    # Or most of the sum of squares comes from the means of the small connected components.
    labels, sizes = _connected_components(neighbors)
    between = np.square(np.bincount(labels, scores)) / sizes
    return bool(between[sizes < _SMALL_SHARE * len(labels)].sum() > scores @ scores / 2)


def _connected_components(neighbors: Neighbors) -> tuple[Array, Array]:
    """Each row's connected component, and the size of each."""
    labels = connected_components(edge_matrix(neighbors.rows), directed=False)[1]
    return labels, np.bincount(labels)


def _width(embedding: Array) -> Array:
    low, high = np.quantile(embedding, [0.05, 0.95], axis=0)
    return high - low
