"""How large a sparse factorization will be. Importing this module loads Numba."""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array


@compiled()
def factor_entries(indptr: Array, indices: Array) -> int:
    """The entries of L and U for a symmetric CSR pattern, by walking its elimination tree."""
    size = len(indptr) - 1
    parent, visited = np.full(size, -1), np.arange(size)
    below = 0
    for row in range(size):
        for column in indices[indptr[row] : indptr[row + 1]]:
            node = np.int64(column)
            while node < row and visited[node] != row:
                visited[node] = row
                below += 1
                if parent[node] < 0:
                    parent[node] = row
                node = parent[node]
    return 2 * (below + size)
