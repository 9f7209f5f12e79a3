"""Compiled neighbour searches over many subsets of columns. Importing this module loads Numba.

The distances over the columns that subsets share are found once for each query, and a subset adds
its own. Rows are dealt into lanes whose minima vectorise; only the best few lanes are searched.
"""

import numpy as np
from numba import njit

from dimpipe.numerics.arrays import Array
from dimpipe.numerics.nearest import TIE, admit, keep_smallest

_LANES = 64


@njit(nogil=True, cache=True)
def predict_with_more(
    train: Array, test: Array, y: Array, shared: Array, own: Array, count: int, classes: int
) -> Array:
    """Subsets x queries. Each subset is the shared columns and a row of `own`."""
    predicted = np.empty((len(own), test.shape[1]))
    distances, lanes, bounds, nearest, rows, votes = _buffers(train.shape[1], count, classes)
    base = np.empty(train.shape[1])
    for query in range(test.shape[1]):
        base[:] = 0.0
        for column in shared:
            _add(base, base, train[column], test[column, query])
        for subset in range(len(own)):
            _add(distances, base, train[own[subset, 0]], test[own[subset, 0], query])
            for column in own[subset, 1:]:
                _add(distances, distances, train[column], test[column, query])
            _find(distances, lanes, bounds, nearest, rows)
            predicted[subset, query] = _vote(y, rows, votes)
    return predicted


@njit(nogil=True, cache=True)
def predict_with_less(
    train: Array, test: Array, y: Array, shared: Array, dropped: Array, count: int, classes: int
) -> Array:
    """As above, for the shared columns with all but one of `dropped`, each in turn.

    Sums from the two ends meet around the missing column: subtracting it would cancel digits.
    """
    height, subsets = train.shape[1], len(dropped)
    predicted = np.empty((subsets, test.shape[1]))
    distances, lanes, bounds, nearest, rows, votes = _buffers(height, count, classes)
    before, after = np.empty(height), np.zeros((subsets, height))
    for query in range(test.shape[1]):
        before[:] = 0.0
        for column in shared:
            _add(before, before, train[column], test[column, query])
        for at in range(subsets - 1, 0, -1):
            _add(after[at - 1], after[at], train[dropped[at]], test[dropped[at], query])
        for at in range(subsets):
            for row in range(height):
                distances[row] = before[row] + after[at, row]
            _find(distances, lanes, bounds, nearest, rows)
            predicted[at, query] = _vote(y, rows, votes)
            _add(before, before, train[dropped[at]], test[dropped[at], query])
    return predicted


@njit(nogil=True, cache=True)
def _buffers(height: int, count: int, classes: int) -> tuple[Array, ...]:
    width = _LANES * (1 + count // 16)
    padded = np.full(-(-height // (4 * width)) * 4 * width, np.inf)
    rows, votes = np.empty(count, np.int64), np.zeros(classes, np.int64)
    return padded, np.empty(width), np.empty(count), np.empty(count), rows, votes


@njit(nogil=True, cache=True, inline="always", fastmath={"contract"})
def _add(out: Array, base: Array, column: Array, value: float) -> None:
    for row in range(len(column)):
        out[row] = base[row] + (column[row] - value) ** 2


@njit(nogil=True, cache=True, inline="always")
def _find(distances: Array, lanes: Array, bounds: Array, nearest: Array, rows: Array) -> None:
    width = len(lanes)
    lanes[:] = np.inf
    for start in range(0, len(distances), 4 * width):
        first, second = distances[start:], distances[start + width :]
        third, fourth = distances[start + 2 * width :], distances[start + 3 * width :]
        for lane in range(width):
            least = min(min(first[lane], second[lane]), min(third[lane], fourth[lane]))
            lanes[lane] = min(lanes[lane], least)
    bounds[:] = np.inf
    for lane in range(width):
        if lanes[lane] < bounds[-1]:
            keep_smallest(bounds, lanes[lane])
    limit = bounds[-1] * (1 + 2 * TIE)
    nearest[:] = np.inf
    rows[:] = len(distances)
    for lane in range(width):
        if lanes[lane] <= limit:
            for row in range(lane, len(distances), width):
                if distances[row] <= limit:
                    admit(nearest, rows, distances[row], row)


@njit(nogil=True, cache=True, inline="always")
def _vote(y: Array, rows: Array, votes: Array) -> float:
    """The neighbours' mean; or, if there are classes to count, the first of the commonest."""
    if not len(votes):
        total = 0.0
        for row in rows:
            total += y[row]
        return total / len(rows)
    winner = int(y[rows[0]])
    for row in rows:
        label = int(y[row])
        votes[label] += 1
        if votes[label] > votes[winner] or (votes[label] == votes[winner] and label < winner):
            winner = label
    for row in rows:
        votes[int(y[row])] = 0
    return float(winner)
