"""Compiled loops that keep each query's nearest rows so far. Importing this module loads Numba.

A query's "heap" is two short arrays in increasing order: squared distances, and their rows.
"""

from typing import Any

import numpy as np
from numba import uint64

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE

# Products are compared this many at a time, by SIMD, with a limit that is then brought up to date.
_BATCH = 256


@compiled(forceinline=True, allocates=False)
def push(distances: Array, rows: Array, distance: float, row: int) -> None:
    """Insert a row in a heap, if it is near enough. Of tied rows, the lower comes first."""
    low, high = distance * (1 - TIE), distance * (1 + TIE)
    slot = size = len(rows)
    while slot and (
        high < distances[slot - 1] or (low <= distances[slot - 1] and row < rows[slot - 1])
    ):
        if slot < size:
            distances[slot], rows[slot] = distances[slot - 1], rows[slot - 1]
        slot -= 1
    if slot < size:
        distances[slot], rows[slot] = distance, row


@compiled()
def push_distances(squares: Array, exclude: Array, distances: Array, rows: Array) -> None:
    """Fill each query's heap from its squared distances to every row."""
    for query in range(len(squares)):
        limit = np.inf
        for row, square in enumerate(squares[query]):
            if square < limit and row != exclude[query]:
                push(distances[query], rows[query], max(square, 0.0), row)
                limit = distances[query, -1]


@compiled()
def push_candidates(
    candidates: Array,
    queries: Array,
    reference: Array,
    exclude: Array,
    distances: Array,
    rows: Array,
) -> None:
    """Fill each query's heap from its list of candidate rows, in which -1 is padding."""
    for query in range(len(queries)):
        # Touch every cache line first, so that the rows are fetched together and not in turn.
        for row in candidates[query]:
            for column in range(0, reference.shape[1], 64 // reference.itemsize):
                distances[query, 0] += reference[row, column]  # infinity stays as it is
        for row in candidates[query]:
            if row >= 0 and row != exclude[query]:
                distance = _squared_distance(queries[query], reference[row])
                push(distances[query], rows[query], distance, row)


@compiled(fastmath={"reassoc", "contract"})
def _squared_distance(left: Array, right: Array) -> float:
    total = 0.0
    for column in range(len(left)):
        total += (np.float64(left[column]) - np.float64(right[column])) ** 2
    return total


@compiled()
def push_tile(
    products: Array,
    query_norms: Array,
    norms: Array,
    error: float,
    first: int,
    queries: Array,
    reference: Array,
    exclude: Array,
    bounds: Array,
    distances: Array,
    rows: Array,
) -> None:
    """Update each query's heap with a tile of the reference that starts at row `first`.

    The float32 products bound each distance from both sides, to within `error` times the two
    norms. `bounds` holds each query's smallest upper bounds, and only a row whose lower bound is
    under the last of them is measured exactly.
    """
    upper_norms, lower_norms = norms * (1 + error), norms * (1 - error)
    flags = np.zeros(_BATCH, np.uint8)
    flagged = np.empty(len(norms) + 8, np.intp)
    for query in range(len(queries)):
        product, smallest = products[query], bounds[query]
        excluded = exclude[query] - first
        slack = 2 * error * query_norms[query]
        count = 0
        for start in range(0, len(norms), _BATCH):
            limit = smallest[-1] + slack
            lows, values = lower_norms[start : start + _BATCH], product[start : start + _BATCH]
            for at in range(len(values)):
                # `not >` also flags a NaN, from a product that overflowed.
                flags[at] = not lows[at] - 2.0 * values[at] > limit
            known = count
            count = _append_flagged(flags, len(values), start, flagged, count)
            for at in flagged[known:count]:
                upper = upper_norms[at] - 2.0 * product[at]
                if upper < smallest[-1] and at != excluded:
                    _insert_sorted(smallest, upper)
        for at in flagged[:count]:
            if not lower_norms[at] - 2.0 * product[at] > smallest[-1] + slack and at != excluded:
                distance = _squared_distance(queries[query], reference[first + at])
                push(distances[query], rows[query], distance, first + at)


@compiled(inline="always")
def _insert_sorted(values: Array, value: float) -> None:
    """Insert a value in an increasing array, dropping its last."""
    slot = len(values) - 1
    while slot and value < values[slot - 1]:
        values[slot] = values[slot - 1]
        slot -= 1
    values[slot] = value


@compiled()
def push_pairs(
    products: Array, norms: Array, top: int, left: int, bounds: Array, rows: Array
) -> None:
    """Offer each pair in a tile to the heaps of both its rows, which hold lower bounds.

    The tile starts at rows `top` and `left`, and only pairs right of the diagonal count.
    """
    height, width = products.shape
    flags = np.zeros(_BATCH, np.uint8)
    flagged = np.empty(_BATCH + 8, np.intp)
    other_norms = norms[left : left + width]
    other_limits = bounds[left : left + width, -1].copy()
    for row in range(top, top + height):
        product, norm = products[row - top], norms[row]
        for start in range(max(row + 1 - left, 0), width, _BATCH):
            span, limit = slice(start, start + _BATCH), bounds[row, -1]
            others, values, limits = other_norms[span], product[span], other_limits[span]
            for at in range(len(values)):
                flags[at] = norm + others[at] - 2.0 * values[at] < max(limit, limits[at])
            for at in flagged[: _append_flagged(flags, len(values), start, flagged, 0)]:
                bound = norm + other_norms[at] - 2.0 * product[at]
                if bound < bounds[row, -1]:
                    _push_bound(bounds, rows, row, bound, left + at)
                if bound < other_limits[at]:
                    _push_bound(bounds, rows, left + at, bound, row)
                    other_limits[at] = bounds[left + at, -1]


@compiled(inline="always")
def _push_bound(bounds: Array, rows: Array, query: int, bound: float, row: int) -> None:
    """Insert a row in a query's heap of bounds, dropping its last. Ties do not matter here."""
    slot = bounds.shape[1] - 1
    while slot and bound < bounds[query, slot - 1]:
        bounds[query, slot], rows[query, slot] = bounds[query, slot - 1], rows[query, slot - 1]
        slot -= 1
    bounds[query, slot], rows[query, slot] = bound, row


@compiled(inline="always")
def _append_flagged(flags: Array, length: int, start: int, flagged: Array, count: int) -> int:
    """Append `start` plus the position of each set flag to `flagged`; return its new count."""
    flags[length:] = 0
    words = flags.view(np.uint64)  # most flags are clear, so test eight at a time
    for word in range((length + 7) // 8):
        if words[word]:
            for at in range(8 * word, 8 * word + 8):
                flagged[count] = start + at
                count += flags[at]
    return count


@compiled(fastmath={"contract"})
def search_blocks_by_prefix(
    blocks: Array, block_rows: Array, order: Array, queries: Array, sizes: Array, n_neighbors: int
) -> Array:
    """Queries x sizes x neighbours, visiting the blocks of a `BlockIndex` in the given order.

    A distance only grows as columns are added. So a block is abandoned as soon as all its rows are
    further from a query than the query's neighbours on all the columns are.
    """
    nearest = np.full((len(queries), len(sizes), n_neighbors), np.inf)
    rows = np.full(nearest.shape, block_rows.size)
    bounds = np.full(nearest.shape[:2], np.finfo(np.float64).max)
    height: Any = uint64(blocks.shape[2])
    width: Any = uint64(sizes[-1])
    distances = np.empty(blocks.shape[2])
    for block in order:
        for query in range(len(queries)):
            for row in range(height):
                distances[row] = 0.0
            prefix, final_bound = 0, bounds[query, len(sizes) - 1]
            for column in range(width):
                value, bound = queries[query, column], bounds[query, prefix]
                n_near = n_possible = 0
                for row in range(height):
                    distance = distances[row] + (blocks[block, column, row] - value) ** 2
                    distances[row] = distance
                    n_near += distance <= bound
                    n_possible += distance <= final_bound
                if not n_possible:
                    break
                if column + 1 < sizes[prefix]:
                    continue
                if n_near:
                    heap = nearest[query, prefix], rows[query, prefix]
                    bounds[query, prefix] = _push_block(distances, block_rows[block], bound, *heap)
                prefix += 1
    return rows


@compiled()
def _push_block(
    distances: Array, block_rows: Array, bound: float, nearest: Array, rows: Array
) -> float:
    """Push a block's rows that are within the bound, and return the bound as it then stands."""
    for row in range(len(distances)):
        if distances[row] <= bound:
            push(nearest, rows, distances[row], block_rows[row])
            bound = min(bound, nearest[-1] * (1 + 2 * TIE))
    return bound
