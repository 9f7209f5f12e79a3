"""Compiled loops that pick nearest rows. Importing this module loads Numba."""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE

_compiled = compiled()

# Products are screened this many at a time, in vector registers, against a limit that then falls.
_STRETCH = 256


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
    flags, places = np.zeros(_STRETCH, np.uint8), np.empty(len(norms) + 8, np.intp)
    for query in range(len(queries)):
        product, smallest, skipped = products[query], bounds[query], own[query] - first
        slack, count = 2 * error * query_norms[query], 0
        for start in range(0, len(norms), _STRETCH):
            span, limit = slice(start, start + _STRETCH), smallest[-1] + slack
            lows, values = below[span], product[span]
            for at in range(len(values)):
                # Written so that a product that overflowed is measured too.
                flags[at] = not lows[at] - 2.0 * values[at] > limit
            known, count = count, _list_flagged(flags, len(values), start, places, count)
            for at in places[known:count]:
                upper = above[at] - 2.0 * product[at]
                if upper < smallest[-1] and at != skipped:
                    keep_smallest(smallest, upper)
        for at in places[:count]:
            if not below[at] - 2.0 * product[at] > smallest[-1] + slack and at != skipped:
                distance = _squared_distance(queries[query], reference[first + at])
                admit(distances[query], rows[query], distance, first + at)


@_compiled
def offer_pairs(
    products: Array, norms: Array, top: int, left: int, bounds: Array, rows: Array
) -> None:
    """Offer each pair of a tile to the lists of both its rows, which keep the lowest bounds.

    The tile starts at rows `top` and `left`, and only pairs right of the diagonal count.
    """
    height, width = products.shape
    flags, places = np.zeros(_STRETCH, np.uint8), np.empty(_STRETCH + 8, np.intp)
    lows, limits = norms[left : left + width], bounds[left : left + width, -1].copy()
    for row in range(top, top + height):
        product, low = products[row - top], norms[row]
        for start in range(max(row + 1 - left, 0), width, _STRETCH):
            span, limit = slice(start, start + _STRETCH), bounds[row, -1]
            others, values, theirs = lows[span], product[span], limits[span]
            for at in range(len(values)):
                flags[at] = low + others[at] - 2.0 * values[at] < max(limit, theirs[at])
            for at in places[: _list_flagged(flags, len(values), start, places, 0)]:
                bound = low + lows[at] - 2.0 * product[at]
                if bound < bounds[row, -1]:
                    _keep_lowest(bounds, rows, row, bound, left + at)
                if bound < limits[at]:
                    _keep_lowest(bounds, rows, left + at, bound, row)
                    limits[at] = bounds[left + at, -1]


@compiled(inline="always")
def _keep_lowest(bounds: Array, rows: Array, owner: int, bound: float, row: int) -> None:
    place = bounds.shape[1] - 1
    while place and bound < bounds[owner, place - 1]:
        bounds[owner, place], rows[owner, place] = bounds[owner, place - 1], rows[owner, place - 1]
        place -= 1
    bounds[owner, place], rows[owner, place] = bound, row


@compiled(inline="always")
def _list_flagged(flags: Array, length: int, start: int, places: Array, count: int) -> int:
    """Append the places of the set flags, passing over eight clear ones at a time."""
    flags[length:] = 0
    words = flags.view(np.uint64)
    for word in range((length + 7) // 8):
        if words[word]:
            for at in range(8 * word, 8 * word + 8):
                places[count] = start + at
                count += flags[at]
    return count


@_compiled
def choose_nearest(squares: Array, own: Array, distances: Array, rows: Array) -> None:
    """Fill in each query's nearest rows, from its squared distances to them all."""
    for query in range(len(squares)):
        limit = np.inf
        for row, square in enumerate(squares[query]):
            if square < limit and row != own[query]:
                admit(distances[query], rows[query], max(square, 0.0), row)
                limit = distances[query, -1]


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
