"""The fuzzy graph: how strongly each row belongs with each of its neighbours."""

import numpy as np
from scipy.sparse import csr_array

from dimpipe.arrays.core import Array, Matrix

# The layout magnifies any difference, so weights are rounded to this many steps. Rows that differ
# only in float64's last digits, as sparse and dense arithmetic leave them, then give one picture.
_STEPS = 2**14
_BAND = 2**14


def memberships(distances: Array) -> Array:
    """The weight of each row's edges: 1 to its nearest neighbour, and log2(k) in all."""
    from dimpipe.manifold.umap import loops

    weights = np.empty(distances.shape)
    loops.memberships(np.ascontiguousarray(distances, float), weights)
    return weights


def fuzzy_graph(neighbors: Array, distances: Array) -> Matrix:
    """The symmetric float32 graph in which edges of weights v and w unite as v + w - vw."""
    size, count = neighbors.shape
    # That is 1 - (1 - v)(1 - w), so the logarithms of the complements add.
    logs = np.empty((size, count), np.float32)
    for top in range(0, size, _BAND):
        weights = np.round(memberships(distances[top : top + _BAND]) * _STEPS) / _STEPS
        with np.errstate(divide="ignore"):
            logs[top : top + _BAND] = np.log1p(-weights)
    graph = by_row(neighbors, logs)
    graph = graph + graph.T
    np.negative(np.expm1(graph.data, out=graph.data), out=graph.data)
    return graph


def by_row(neighbors: Array, values: Array) -> Matrix:
    """A square matrix with each row's values at its neighbours, and indices as short as may be."""
    size, count = neighbors.shape
    dtype = np.int32 if 2 * neighbors.size < 2**31 else np.int64
    starts = np.arange(0, neighbors.size + 1, count).astype(dtype)
    return csr_array((values.ravel(), neighbors.astype(dtype).ravel(), starts), shape=(size, size))
