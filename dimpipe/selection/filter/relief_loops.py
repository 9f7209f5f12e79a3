"""A compiled loop over rows and their neighbours. Importing this module loads Numba."""

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array


@compiled(fastmath={"contract"})
def add_differences(
    queries: Array, reference: Array, neighbors: Array, weights: Array, total: Array
) -> None:
    """Add to each column's total the weighted absolute differences of queries and neighbours."""
    for query in range(len(queries)):
        own = queries[query]
        for place in range(neighbors.shape[1]):
            other, weight = reference[neighbors[query, place]], weights[query, place]
            for column in range(len(total)):
                total[column] += weight * abs(own[column] - other[column])
