"""Compiled searches over subsets of the columns. Importing this module loads Numba.

Each fills `found`, which is subsets x queries x neighbours. Values are columns x rows unless it
says otherwise, and distances are squared. Indices are unsigned, and loops add booleans in place of
branching, wherever that was measured to matter.
"""

from typing import Any

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE
from dimpipe.neighbors.loops import push

# Row i is in lane i % lanes. There are this many lanes, or more for many neighbours.
_LANES = 64
# Loops take this many rows at once, so that running minima are loaded and stored less often.
_UNROLL = 4
_MAX_BISECTIONS = 40

uint64: Any = np.uint64
_compiled = compiled(fastmath={"contract"})


@_compiled
def search_unsettled(train: Array, test: Array, shared: Array, own: Array, found: Array) -> None:
    """Brute force, wherever `found` is -1. Distances on the shared columns are summed only once."""
    train, zeros, scratch = _padded(train, found.shape[2])
    base, partial = zeros.copy(), zeros.copy()
    minima, candidates, nearest, rows = scratch
    for query in range(test.shape[1]):
        summed = False
        for subset in range(len(own)):
            if found[subset, query, 0] >= 0:
                continue
            if not summed:
                _add_columns(base, zeros, train, test, query, shared)
                summed = True
            last = own[subset, -1]
            value = test[last, query]
            if own.shape[1] == 1:
                _find_nearest(base, train, last, value, minima, candidates, nearest, rows)
            else:
                _add_columns(partial, base, train, test, query, own[subset, :-1])
                _find_nearest(partial, train, last, value, minima, candidates, nearest, rows)
            _store(found, subset, query, rows)


@_compiled
def search_dropping_each(
    train: Array, test: Array, shared: Array, dropped: Array, found: Array
) -> None:
    """Brute force on the shared columns with all but one of `dropped`, as in backward selection.

    A distance is the sum over the columns before the missing one plus the sum over those after it.
    Subtracting that column from the total would cancel digits.
    """
    train, zeros, scratch = _padded(train, found.shape[2])
    minima, candidates, nearest, rows = scratch
    before, total = zeros.copy(), zeros.copy()
    after = np.zeros((len(dropped), len(zeros)))
    zero_column = np.zeros((1, len(zeros)))
    for query in range(test.shape[1]):
        _add_columns(before, zeros, train, test, query, shared)
        for at in range(len(dropped) - 1, 0, -1):
            _add_columns(after[at - 1], after[at], train, test, query, dropped[at : at + 1])
        for subset, column in enumerate(dropped):
            for row in range(len(total)):
                total[row] = before[row] + after[subset, row]
            _find_nearest(total, zero_column, 0, 0.0, minima, candidates, nearest, rows)
            _store(found, subset, query, rows)
            _add_column(before, train[column], test[column, query])


@_compiled
def _padded(train: Array, n_neighbors: int) -> tuple[Array, Array, tuple[Array, ...]]:
    """The columns padded to fill the lanes; distances of 0, or infinity for the padding; and
    scratch arrays for `_find_nearest`.
    """
    n_lanes, n_rows = _LANES * (1 + n_neighbors // 16), train.shape[1]
    length = n_rows + -n_rows % (_UNROLL * n_lanes)
    padded = np.zeros((len(train), length))
    padded[:, :n_rows] = train
    zeros = np.zeros(length)
    zeros[n_rows:] = np.inf
    candidates = np.empty(length + n_lanes + 1, np.uint64)
    rows = np.empty(n_neighbors, np.int64)
    return padded, zeros, (np.empty(n_lanes), candidates, np.empty(n_neighbors), rows)


@_compiled
def _add_columns(
    out: Array, base: Array, train: Array, test: Array, query: int, columns: Array
) -> None:
    """Set `out` to `base` plus the query's distances on these columns."""
    for row in range(len(out)):
        out[row] = base[row]
    for column in columns:
        _add_column(out, train[column], test[column, query])


@compiled(fastmath={"contract"}, inline="always")
def _add_column(distances: Array, column: Array, value: float) -> None:
    for row in range(len(distances)):
        distances[row] += (column[row] - value) ** 2


@compiled(inline="always")
def _store(found: Array, subset: int, query: int, rows: Array) -> None:
    for slot in range(len(rows)):
        found[subset, query, slot] = rows[slot]


@compiled(fastmath={"contract"}, allocates=False)
def _find_nearest(
    base: Array,
    train: Array,
    column: int,
    value: float,
    minima: Array,
    candidates: Array,
    nearest: Array,
    rows: Array,
) -> None:
    """Fill `rows`, in any order, with the nearest by `base` plus one more column.

    The least distance in each lane is found by SIMD, and only the best few lanes are then searched.
    """
    n_lanes, length, column = uint64(len(minima)), uint64(len(base)), uint64(column)

    def distance(row: int) -> float:
        return base[row] + (train[column, row] - value) ** 2

    for lane in range(n_lanes):
        minima[lane] = np.inf
    for start in range(uint64(0), length, uint64(_UNROLL) * n_lanes):
        for lane in range(n_lanes):
            least = minima[lane]
            for step in range(_UNROLL):
                least = min(least, distance(uint64(start) + uint64(step) * n_lanes + lane))
            minima[lane] = least

    # The k-th neighbour is no further than the k-th smallest of the lanes' minima.
    for slot in range(len(nearest)):
        nearest[slot] = np.inf
    for lane in range(n_lanes):
        carried = minima[lane]
        for slot in range(len(nearest)):
            nearest[slot], carried = min(nearest[slot], carried), max(nearest[slot], carried)
    limit = nearest[-1] * (1 + 2 * TIE)

    # `candidates` lists the lanes that reach the limit and, from `first` on, their rows that do.
    first = uint64(0)
    for lane in range(n_lanes):
        candidates[first] = lane
        first += uint64(minima[lane] <= limit)
    end = first
    for at in range(first):
        for row in range(candidates[at], length, n_lanes):
            candidates[end] = row
            end += uint64(distance(uint64(row)) <= limit)

    if end - first == len(rows):
        for at in range(uint64(len(rows))):
            rows[at] = candidates[first + at]
        return
    for slot in range(len(rows)):
        nearest[slot], rows[slot] = np.inf, length
    for at in range(first, end):
        push(nearest, rows, distance(candidates[at]), np.int64(candidates[at]))


@_compiled
def search_shortlists(
    shared: Array, added: Array, test_shared: Array, test_added: Array, length: int, found: Array
) -> None:
    """Search the shared columns plus each added one, as in forward selection.

    A row is at least as far as the shared columns make it. So each query shortlists up to `length`
    rows by those, and ranks them for all the added columns at once, by SIMD. `found` is left as it
    is where a row off the list, or a near tie, could change the answer. The added values are
    rows x columns.
    """
    n_rows, n_subsets = added.shape
    n_neighbors = found.shape[2]
    base = np.empty(n_rows)
    shortlist = np.zeros(n_rows + _UNROLL, np.uint64)
    # Positive floats keep their order when read as integers. A key is such an integer, with its
    # last bits (those under `step`) replaced by the row's position in the shortlist.
    rounded = np.empty((_UNROLL + 1, n_subsets), np.float32)
    keys = rounded.view(np.int32)
    step = np.int32(2 ** int(np.log2(length + _UNROLL) + 1))
    best = np.empty((n_neighbors + 1, n_subsets), np.int32)
    radius = 1.0
    for query in range(len(test_added)):
        for row in range(n_rows):
            base[row] = 0.0
        for column in range(len(shared)):
            value = test_shared[column, query]
            for row in range(n_rows):
                base[row] += (shared[column, row] - value) ** 2
        radius = _radius_holding(base, length, radius)
        size = uint64(0)
        for row in range(n_rows):
            shortlist[size] = row
            size += uint64(base[row] < radius)
        if size < n_neighbors:
            continue
        # The ranking starts full of the radius, since a row off the list may be that near.
        rounded[_UNROLL] = radius
        best[:] = keys[_UNROLL, 0] & -step
        for first in range(0, np.int64(size), _UNROLL):
            for at in range(_UNROLL):
                listed = shortlist[first + at]
                start = base[listed] if first + at < size else np.inf
                for subset in range(n_subsets):
                    difference = added[listed, subset] - test_added[query, subset]
                    rounded[at, subset] = start + difference**2
            _merge_keys(keys, best, np.int32(first), step)
        for subset in range(n_subsets):
            if best[n_neighbors, subset] - best[n_neighbors - 1, subset] >= 2 * step:
                for slot in range(n_neighbors):
                    found[subset, query, slot] = shortlist[best[slot, subset] & (step - 1)]


@_compiled
def _radius_holding(distances: Array, count: int, guess: float) -> float:
    """By bisection, a value that at most `count` distances are under: nearly that many, if ties
    allow.
    """
    low, high = 0.0, np.inf
    if count >= len(distances):
        return high
    guess = guess or 1.0
    for _ in range(_MAX_BISECTIONS):
        under = 0
        for row in range(len(distances)):
            under += distances[row] < guess
        if 0.8 * count <= under <= count:
            return guess
        if under < count:
            low = guess
        else:
            high = guess
        guess = 3 * low if high == np.inf else (low + high) / 2
    return low


@_compiled
def _merge_keys(keys: Array, best: Array, first: int, step: int) -> None:
    """Mark the keys with their positions, from `first`, and merge them into the sorted `best`."""
    for at in range(_UNROLL):
        for subset in range(keys.shape[1]):
            keys[at, subset] = (keys[at, subset] & -step) | (first + at)
    for slot in range(len(best)):
        for subset in range(keys.shape[1]):
            least = best[slot, subset]
            for at in range(_UNROLL):
                least, keys[at, subset] = min(least, keys[at, subset]), max(least, keys[at, subset])
            best[slot, subset] = least


@_compiled
def search_sorted(train: Array, order: Array, test: Array, test_order: Array, found: Array) -> None:
    """Search each column alone, outwards from the query's position among the sorted values."""
    n_rows, n_neighbors = train.shape[1], found.shape[2]
    values, value_rows = np.empty(n_rows), np.empty(n_rows, np.int64)
    nearest, rows = np.empty(n_neighbors), np.empty(n_neighbors, np.int64)
    for column in range(len(train)):
        # Ties go to the lower row, so only the first few of equal values can be neighbours.
        size = 0
        for row in order[column]:
            values[size], value_rows[size] = train[column, row], row
            size += size < n_neighbors or values[size - n_neighbors] != values[size]
        position = 0
        for query in test_order[column]:
            value = test[column, query]
            while position < size and values[position] < value:
                position += 1
            for slot in range(n_neighbors):
                nearest[slot], rows[slot] = np.inf, n_rows
            below, above = position - 1, position
            while below >= 0 or above < size:
                up = below < 0 or (above < size and values[above] - value < value - values[below])
                at = above if up else below
                distance = (values[at] - value) ** 2
                if distance > nearest[-1] * (1 + 2 * TIE):
                    break
                push(nearest, rows, distance, value_rows[at])
                above += up
                below -= not up
            _store(found, column, query, rows)
