"""Finds the axes of an embedding that a few rows have taken over, leaving the rest in a heap."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from dimpipe.arrays.core import Array
from dimpipe.manifold.connectivity import edge_matrix
from dimpipe.neighbors.exact import Neighbours

# The span of an axis is that of its middle 90% of rows, in standard deviations: 3.3 if normal.
NARROW, COLLAPSED = 2.0, 1.0
"""A fit with a span under the first is tried again; one that ends under the second is refused."""

# With fewer rows, the outer 5% are no more than a handful in any case.
_FEWEST_ROWS = 100
# Late axes, and those far shorter than the longest, may rightly describe a few rows.
_JUDGED_AXES, _SHORTEST = 5, 0.05
# Rows this many standard deviations out are a cluster if this share of their links stay among them.
_FAR, _CLOSED = 2, 0.9
# So is a piece of the graph with less than this share of the rows.
_SMALL_PIECE = 0.1
# A row this many spans from the median is remote: five standard deviations, if normal.
_REMOTE = 1.5
# So is one whose last neighbour is this many times as far as its neighbours' own are.
_ISOLATED = 8


def narrow_axes(places: Array, neighbours: Neighbours, least_span: float) -> list[int]:
    """The axes with less than this span, but for those that set a small cluster apart."""
    if len(places) < _FEWEST_ROWS:
        return []
    spreads, narrow = places.std(axis=0), []
    for number, axis in enumerate(places.T[:_JUDGED_AXES]):
        spread = spreads[number]
        if spread <= _SHORTEST * spreads.max() or _width(axis) >= least_span * spread:
            continue
        if not _shows_a_cluster((axis - np.median(axis)) / spread, neighbours):
            narrow.append(number)
    return narrow


def remote_rows(places: Array, neighbours: Neighbours) -> Array:
    """Which rows lie far from the rest on any of these axes, and not with a piece of their own."""
    offsets = np.abs(places - np.median(places, axis=0))
    pieces, sizes = _pieces(neighbours)
    in_large_piece = sizes[pieces] >= _SMALL_PIECE * len(pieces)
    return (offsets > _REMOTE * _width(places)).any(axis=1) & in_large_piece


def isolated_rows(neighbours: Neighbours) -> Array:
    """Which rows have a far wider neighbourhood than their neighbours do, if only a few have."""
    reach = neighbours.distances[:, -1]
    isolated = reach > _ISOLATED * np.median(reach[neighbours.rows], axis=1)
    return isolated & (len(reach) >= _FEWEST_ROWS and isolated.mean() < _SMALL_PIECE)


def _shows_a_cluster(scores: Array, neighbours: Neighbours) -> bool:
    far = np.abs(scores) > _FAR
    if far.any() and far[neighbours.rows[far]].mean() >= _CLOSED:
        return True
    # Or most of the sum of squares comes from where the small pieces lie, and not from within them.
    pieces, sizes = _pieces(neighbours)
    between = np.square(np.bincount(pieces, scores)) / sizes
    return bool(between[sizes < _SMALL_PIECE * len(pieces)].sum() > scores @ scores / 2)


def _pieces(neighbours: Neighbours) -> tuple[Array, Array]:
    """Each row's piece of the graph, and each piece's size."""
    pieces = connected_components(edge_matrix(neighbours.rows), directed=False)[1]
    return pieces, np.bincount(pieces)


def _width(places: Array) -> Array:
    low, high = np.quantile(places, [0.05, 0.95], axis=0)
    return high - low
