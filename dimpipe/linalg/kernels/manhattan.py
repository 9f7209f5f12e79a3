"""Manhattan distances, which no matrix product gives. Importing this module loads Numba."""

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

# This many points stay in the cache while every row goes by.
_TILE = 64


@compiled(fastmath={"reassoc", "contract"})
def manhattan_distances(rows: Array, points: Array, out: Array) -> None:
    zero = out.dtype.type(0)
    for first in range(0, len(points), _TILE):
        for row in range(len(rows)):
            for point in range(first, min(first + _TILE, len(points))):
                total = zero
                for column in range(rows.shape[1]):
                    total += abs(rows[row, column] - points[point, column])
                out[row, point] = total
