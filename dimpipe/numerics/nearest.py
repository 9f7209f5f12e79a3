"""Compiled loops that pick nearest rows. Importing this module loads Numba."""

import numpy as np

from dimpipe.numerics.arrays import Array
from dimpipe.numerics.compiling import compiled
from dimpipe.numerics.points import TIE

_compiled = compiled()


@compiled(inline="always")
def admit(distances: Array, rows: Array, distance: float, row: int) -> None:
    """Put a row among the nearest so far, which are in order, if it belongs there."""
    low, high = distance * (1 - TIE), distance * (1 + TIE)
    place = last = len(rows)
    while place and (
        high < distances[place - 1] or (low <= distances[place - 1] and row < rows[place - 1])
    ):
        if place < last:
            distances[place], rows[place] = distances[place - 1], rows[place - 1]
        place -= 1
    if place < last:
        distances[place], rows[place] = distance, row


@compiled(inline="always")
def keep_smallest(smallest: Array, value: float) -> None:
    """Put a value in an increasing array, in place of its last."""
    place = len(smallest) - 1
    while place and value < smallest[place - 1]:
        smallest[place] = smallest[place - 1]
        place -= 1
    smallest[place] = value


@compiled(fastmath={"reassoc", "contract"})
def _squared_distance(left: Array, right: Array) -> float:
    total = 0.0
    for column in range(len(left)):
        total += (np.float64(left[column]) - np.float64(right[column])) ** 2
    return total


@_compiled
def refine(
    products: Array,
    query_norms: Array,
    norms: Array,
    error: float,
    first: int,
    queries: Array,
    reference: Array,
    own: Array,
    bounds: Array,
    distances: Array,
    rows: Array,
) -> None:
    """Update each query's nearest rows with a tile of the reference that starts at row `first`.

    The rounded products bound each distance from both sides, to within `error` times the two
    norms. `bounds` holds each query's smallest upper bounds, and only a row whose lower bound is
    under them all is measured exactly.
    """
    above, below = norms * (1 + error), norms * (1 - error)
    for query in range(len(queries)):
        product, smallest, skipped = products[query], bounds[query], own[query] - first
        limit = smallest[-1]
        for at in range(len(norms)):
            upper = above[at] - 2.0 * product[at]
            if upper < limit and at != skipped:
                keep_smallest(smallest, upper)
                limit = smallest[-1]
        limit += 2 * error * query_norms[query]
        for at in range(len(norms)):
            # Written so that a product that overflowed is measured too.
            if not below[at] - 2.0 * product[at] > limit and at != skipped:
                distance = _squared_distance(queries[query], reference[first + at])
                admit(distances[query], rows[query], distance, first + at)


@_compiled
def choose_among(
    candidates: Array, queries: Array, reference: Array, own: Array, distances: Array, rows: Array
) -> None:
    """Update each query's nearest rows with its own list of candidates, in which -1 is none."""
    for query in range(len(queries)):
        for row in candidates[query]:
            if row >= 0 and row != own[query]:
                distance = _squared_distance(queries[query], reference[row])
                admit(distances[query], rows[query], distance, row)


@compiled(fastmath={"reassoc", "contract"})
def local_grams(queries: Array, reference: Array, rows: Array) -> Array:
    """For each query, the float64 inner products of the steps from it to its listed rows."""
    count, width = rows.shape[1], reference.shape[1]
    grams, steps = np.empty((len(queries), count, count)), np.empty((count, width))
    for query in range(len(queries)):
        for i in range(count):
            point = reference[rows[query, i]]
            for column in range(width):
                steps[i, column] = np.float64(point[column]) - np.float64(queries[query, column])
            for j in range(i + 1):
                total = 0.0
                for column in range(width):
                    total += steps[i, column] * steps[j, column]
                grams[query, i, j] = grams[query, j, i] = total
    return grams
