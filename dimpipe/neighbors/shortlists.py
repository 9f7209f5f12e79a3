"""Neighbours by the shared columns and one more, among only the rows that can be near.

A row is at least as far as the shared columns make it. So each query takes a shortlist by those,
and ranks it for all the added columns at once, a column to each lane of a vector. What that leaves
in doubt is NaN, for `running_distances` to settle. Importing this module loads Numba.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE
from dimpipe.neighbors.by_subset import vote
from dimpipe.neighbors.loops import admit

# Rows that pass through the ranking together, so that it is loaded and stored once for them all.
_TOGETHER = 4
_MOST_TRIES = 40
# A row's place in the shortlist takes the last bits of its distance, which must keep enough.
_LONGEST = 2**12

_compiled = compiled(fastmath={"contract"})


def shortlist_length(rows: int, shared: int, count: int) -> int:
    """It holds the neighbours of most queries, if the columns are about as wide as each other."""
    return min(round((2.5 if shared == 1 else 1.2) * np.sqrt(rows * count)) + 4 * count, _LONGEST)


@_compiled
def predict_from_shortlists(
    shared: Array,
    added: Array,
    test_shared: Array,
    test_added: Array,
    y: Array,
    truth: Array,
    count: int,
    priors: Array,
    length: int,
) -> Array:
    """Added columns x queries. The shared values are columns x rows; the added, rows x columns."""
    height, lanes = added.shape
    predicted = np.full((lanes, len(test_added)), np.nan)
    base, listed = np.empty(height), np.zeros(height + _TOGETHER, np.uint64)
    # As integers, positive floats keep their order; each carries its row along in its last bits.
    rounded = np.empty((_TOGETHER + 1, lanes), np.float32)
    keys, best = rounded.view(np.int32), np.empty((count + 1, lanes), np.int32)
    step = np.int32(2 ** int(np.log2(length + _TOGETHER) + 1))
    rows, votes, reach = np.empty(count, np.int64), np.zeros(len(priors), np.int64), 1.0
    for query in range(len(test_added)):
        for row in range(height):
            base[row] = 0.0
        for column in range(len(shared)):
            value = test_shared[column, query]
            for row in range(height):
                base[row] += (shared[column, row] - value) ** 2
        reach, size = _reach(base, reach, length), np.uint64(0)
        for row in range(height):
            listed[size] = row
            size += np.uint64(base[row] < reach)
        if size < count:
            continue
        rounded[_TOGETHER] = reach
        best[:] = keys[_TOGETHER, 0] & -step
        for first in range(0, np.int64(size), _TOGETHER):
            for at in range(_TOGETHER):
                one = listed[first + at]
                start = base[one] if first + at < size else np.inf
                for lane in range(lanes):
                    rounded[at, lane] = start + (added[one, lane] - test_added[query, lane]) ** 2
            _rank(keys, best, np.int32(first), step)
        for lane in range(lanes):
            if best[count, lane] - best[count - 1, lane] >= 2 * step:
                for place in range(count):
                    rows[place] = listed[best[place, lane] & (step - 1)]
                predicted[lane, query] = vote(y, rows, votes, truth[query], priors)
    return predicted


@_compiled
def _reach(distances: Array, guess: float, most: int) -> float:
    """A distance under which there are at most so many rows, and nearly that many if it can."""
    low, high = 0.0, np.inf
    if most >= len(distances):
        return high
    guess = guess or 1.0
    for _ in range(_MOST_TRIES):
        under = 0
        for row in range(len(distances)):
            under += distances[row] < guess
        if 0.8 * most <= under <= most:
            return guess
        low, high = (guess, high) if under < most else (low, guess)
        guess = 3 * low if high == np.inf else (low + high) / 2
    return low


@_compiled
def _rank(keys: Array, best: Array, first: int, step: int) -> None:
    """Put four rows of keys among the smallest, which are in order."""
    for at in range(_TOGETHER):
        for lane in range(keys.shape[1]):
            keys[at, lane] = (keys[at, lane] & -step) | (first + at)
    for place in range(len(best)):
        for lane in range(keys.shape[1]):
            held = best[place, lane]
            for at in range(_TOGETHER):
                held, keys[at, lane] = min(held, keys[at, lane]), max(held, keys[at, lane])
            best[place, lane] = held


def predict_by_each(
    train: Array, test: Array, y: Array, truth: Array, count: int, priors: Array
) -> Array:
    """Columns x queries, by each column alone: a query's neighbours lie around it once sorted."""
    order = np.argsort(train)
    values = np.take_along_axis(train, order, axis=1)
    tied = (values[:, 1:] == values[:, :-1]).any(axis=1)
    order[tied] = np.argsort(train[tied], stable=True)
    return _along_lines(values, order, test, np.argsort(test), y, truth, count, priors)


@_compiled
def _along_lines(
    values: Array,
    order: Array,
    test: Array,
    queue: Array,
    y: Array,
    truth: Array,
    count: int,
    priors: Array,
) -> Array:
    predicted, votes = np.empty(test.shape), np.zeros(len(priors), np.int64)
    line, numbers = np.empty(values.shape[1]), np.empty(values.shape[1], np.int64)
    nearest, rows = np.empty(count), np.empty(count, np.int64)
    for column in range(len(values)):
        # Of equal values, only the first few rows can ever be taken.
        size = place = 0
        for at in range(len(line)):
            line[size], numbers[size] = values[column, at], order[column, at]
            size += at < count or values[column, at - count] != values[column, at]
        for query in queue[column]:
            value = test[column, query]
            while place < size and line[place] < value:
                place += 1
            for at in range(count):
                nearest[at], rows[at] = np.inf, len(line)
            below, above = place - 1, place
            while below >= 0 or above < size:
                up = below < 0 or (above < size and line[above] - value < value - line[below])
                at = above if up else below
                distance = (line[at] - value) ** 2
                if distance > nearest[-1] * (1 + 2 * TIE):
                    break
                admit(nearest, rows, distance, numbers[at])
                below, above = below - (not up), above + up
            predicted[column, query] = vote(y, rows, votes, truth[query], priors)
    return predicted
