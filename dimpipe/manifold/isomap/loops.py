"""Shortest paths to many landmarks at once, in vector registers. Importing this loads Numba."""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

# With no NaN to pass on, a minimum is one instruction.
_compiled = compiled(fastmath={"nnan", "nsz"})


@_compiled
def shortest_paths(
    lengths: Array, indices: Array, indptr: Array, orders: Array, sources: Array
) -> Array:
    """Nodes x sources of path lengths, from a symmetric CSR matrix of edge lengths.

    This is Bellman and Ford's method, which sweeps through the nodes in each of the `orders` in
    turn, until nothing changes. One sweep settles every path whose nodes come in its order.
    """
    size = len(indptr) - 1
    paths, shortest = np.full((size, len(sources)), np.inf), np.empty(len(sources))
    # A node is stale if a neighbour has changed since its last visit.
    stale = np.zeros(size, np.bool_)
    for column, source in enumerate(sources):
        paths[source, column] = 0
        for edge in range(indptr[source], indptr[source + 1]):
            stale[indices[edge]] = True
    sweep = 0
    while stale.any():
        for node in orders[sweep % len(orders)]:
            if not stale[node]:
                continue
            edges = slice(indptr[node], indptr[node + 1])
            _through_neighbors(paths, indices[edges], lengths[edges], shortest)
            stale[node] = changed = False
            for column in range(len(shortest)):
                changed |= shortest[column] < paths[node, column]
                paths[node, column] = min(paths[node, column], shortest[column])
            if changed:
                for other in indices[edges]:
                    stale[other] = True
        sweep += 1
    return paths


@_compiled
def squared_paths(geodesics: Array, neighbors: Array, steps: Array, out: Array) -> None:
    """Fill `out` with the squared lengths of new rows' paths, given their first `steps`."""
    shortest = np.empty(geodesics.shape[1], geodesics.dtype)
    for row in range(len(out)):
        _through_neighbors(geodesics, neighbors[row], steps[row], shortest)
        for column in range(len(shortest)):
            out[row, column] = np.float64(shortest[column]) ** 2


@compiled(inline="always")
def _through_neighbors(paths: Array, neighbors: Array, steps: Array, shortest: Array) -> None:
    """Each path goes through whichever neighbour makes it shortest."""
    for column in range(len(shortest)):
        shortest[column] = np.inf
    # Two neighbours at a time halve the stores. An odd one out is taken twice.
    for one in range(0, len(neighbors), 2):
        other = min(one + 1, len(neighbors) - 1)
        left, right = neighbors[one], neighbors[other]
        to_left, to_right = steps[one], steps[other]
        for column in range(len(shortest)):
            nearer = min(paths[left, column] + to_left, paths[right, column] + to_right)
            shortest[column] = min(shortest[column], nearer)
