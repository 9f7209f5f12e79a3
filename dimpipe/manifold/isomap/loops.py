"""Shortest paths by Dijkstra's method. Importing this module loads Numba.

SciPy's holds the interpreter's lock, so it would use only one core.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array


@compiled()
def shortest_paths(
    lengths: Array, indices: Array, indptr: Array, sources: Array, out: Array
) -> None:
    """Fill a column of `out` for each source, from a CSR matrix of edge lengths."""
    size = len(out)
    # A binary heap of nodes with their distances, and each node's position in it.
    keys, nodes, positions = np.empty(size), np.empty(size, np.int32), np.empty(size, np.int32)
    distances = np.empty(size)
    for column, source in enumerate(sources):
        distances[:] = np.inf
        distances[source], keys[0], nodes[0], count = 0, 0, source, 1
        while count:
            node, reached, count = nodes[0], keys[0], count - 1
            # The hole at the root sinks to a leaf, from where the last entry rises.
            hole = 0
            while 2 * hole + 1 < count:
                child = 2 * hole + 1
                child += (child + 1 < count) & (keys[child + 1] < keys[child])
                keys[hole], nodes[hole] = keys[child], nodes[child]
                positions[nodes[hole]], hole = hole, child
            _sift_up(keys, nodes, positions, hole, keys[count], nodes[count])
            for edge in range(indptr[node], indptr[node + 1]):
                other, distance = indices[edge], reached + lengths[edge]
                if distance < distances[other]:
                    if distances[other] == np.inf:
                        positions[other], count = count, count + 1
                    distances[other] = distance
                    _sift_up(keys, nodes, positions, np.intp(positions[other]), distance, other)
        out[:, column] = distances


@compiled(inline="always")
def _sift_up(keys: Array, nodes: Array, positions: Array, hole: int, key: float, node: int) -> None:
    while hole and key < keys[(hole - 1) // 2]:
        parent = (hole - 1) // 2
        keys[hole], nodes[hole] = keys[parent], nodes[parent]
        positions[nodes[hole]], hole = hole, parent
    keys[hole], nodes[hole], positions[node] = key, node, hole
