"""The nearest rows by the first column, the first two, and so on. Importing this loads Numba.

A distance only grows as columns are added. So a block of rows is given up as soon as all of them
are further from a query than its neighbours by every column are, which for blocks of rows that lie
together takes a few columns.
"""

from typing import Any

import numpy as np
from numba import uint64

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE
from dimpipe.neighbors.loops import admit

_SLACK = 1 + 2 * TIE


@compiled(fastmath={"contract"})
def nearest_by_size(
    blocks: Array, numbers: Array, visits: Array, queries: Array, sizes: Array, count: int
) -> Array:
    """Queries x sizes x neighbours, for increasing sizes.

    `blocks` is blocks x columns x rows, padded with infinity, and `numbers` has those rows' own
    numbers. `visits` orders the blocks; taking the likeliest first makes it quick.
    """
    nearest = np.full((len(queries), len(sizes), count), np.inf)
    rows = np.full(nearest.shape, numbers.size)
    bounds = np.full(nearest.shape[:2], np.finfo(np.float64).max)
    height: Any = uint64(blocks.shape[2])
    width: Any = uint64(sizes[-1])
    distances = np.empty(blocks.shape[2])
    for block in visits:
        for query in range(len(queries)):
            for row in range(height):
                distances[row] = 0.0
            slot, last = 0, bounds[query, len(sizes) - 1]
            for column in range(width):
                value, bound, near, alive = queries[query, column], bounds[query, slot], 0, 0
                for row in range(height):
                    distance = distances[row] + (blocks[block, column, row] - value) ** 2
                    distances[row] = distance
                    near += distance <= bound
                    alive += distance <= last
                if not alive:
                    break
                if column + 1 < sizes[slot]:
                    continue
                if near:
                    found = nearest[query, slot], rows[query, slot]
                    bounds[query, slot] = _admit_all(distances, numbers[block], bound, *found)
                slot += 1
    return rows


@compiled()
def _admit_all(
    distances: Array, numbers: Array, bound: float, nearest: Array, rows: Array
) -> float:
    for row in range(len(distances)):
        if distances[row] <= bound:
            admit(nearest, rows, distances[row], numbers[row])
            bound = min(bound, nearest[-1] * _SLACK)
    return bound
