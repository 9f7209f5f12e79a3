"""Compiled neighbour searches over many subsets of columns. Importing this module loads Numba.

The distances over the columns that subsets share are found once for each query, and a subset adds
its own. Rows are dealt into lanes whose minima vectorise; only the best few lanes are searched.
Indices are unsigned and loops are free of branches wherever that was measured to matter.
"""

from typing import Any

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE
from dimpipe.neighbors.loops import admit

_LANES = 64
# Rows of each lane that are taken between two visits to its minimum.
_DEPTH = 4

uint64: Any = np.uint64
_compiled = compiled(fastmath={"contract"})
_inlined = compiled(fastmath={"contract"}, inline="always")


@_compiled
def predict_with_more(
    train: Array,
    test: Array,
    y: Array,
    truth: Array,
    shared: Array,
    own: Array,
    count: int,
    priors: Array,
    predicted: Array,
) -> None:
    """Fill in each NaN of subsets x queries. A subset is the shared columns and a row of `own`."""
    train, empty, lanes, found, nearest, rows, votes = _buffers(train, count, len(priors))
    base, partial = empty.copy(), empty.copy()
    for query in range(test.shape[1]):
        summed = False
        for subset in range(len(own)):
            if not np.isnan(predicted[subset, query]):
                continue
            if not summed:
                _sum(base, empty, train, test, query, shared)
                summed = True
            last = own[subset, -1]
            if own.shape[1] == 1:
                _find(base, train, last, test[last, query], lanes, found, nearest, rows)
            else:
                _sum(partial, base, train, test, query, own[subset, :-1])
                _find(partial, train, last, test[last, query], lanes, found, nearest, rows)
            predicted[subset, query] = vote(y, rows, votes, truth[query], priors)


@_compiled
def predict_with_less(
    train: Array,
    test: Array,
    y: Array,
    truth: Array,
    shared: Array,
    dropped: Array,
    count: int,
    priors: Array,
) -> Array:
    """Subsets x queries, for the shared columns with all but one of `dropped`, each in turn.

    Sums from the two ends meet around the missing column: subtracting it would cancel digits.
    """
    subsets, predicted = len(dropped), np.empty((len(dropped), test.shape[1]))
    train, empty, lanes, found, nearest, rows, votes = _buffers(train, count, len(priors))
    before, both, after = empty.copy(), empty.copy(), np.zeros((subsets, len(empty)))
    nothing = np.zeros((1, len(empty)))
    for query in range(test.shape[1]):
        _sum(before, empty, train, test, query, shared)
        for at in range(subsets - 1, 0, -1):
            _sum(after[at - 1], after[at], train, test, query, dropped[at : at + 1])
        for at in range(subsets):
            for row in range(len(both)):
                both[row] = before[row] + after[at, row]
            _find(both, nothing, 0, 0.0, lanes, found, nearest, rows)
            predicted[at, query] = vote(y, rows, votes, truth[query], priors)
            _grow(before, train[dropped[at]], test[dropped[at], query])
    return predicted


@_compiled
def _buffers(train: Array, count: int, classes: int) -> tuple[Array, ...]:
    """The columns padded to whole lanes; distances of 0, or infinity for the padding; scratch."""
    width, height = _LANES * (1 + count // 16), train.shape[1]
    length = -(-height // (_DEPTH * width)) * _DEPTH * width
    padded, empty = np.zeros((len(train), length)), np.zeros(length)
    padded[:, :height], empty[height:] = train, np.inf
    found, rows = np.empty(length + width + 1, np.uint64), np.empty(count, np.int64)
    return padded, empty, np.empty(width), found, np.empty(count), rows, np.zeros(classes, np.int64)


@_compiled
def _sum(out: Array, base: Array, train: Array, test: Array, query: int, columns: Array) -> None:
    for row in range(len(out)):
        out[row] = base[row]
    for column in columns:
        _grow(out, train[column], test[column, query])


@_inlined
def _grow(distances: Array, column: Array, value: float) -> None:
    for row in range(len(distances)):
        distances[row] += (column[row] - value) ** 2


@_compiled
def _find(
    base: Array,
    train: Array,
    column: int,
    value: float,
    lanes: Array,
    found: Array,
    nearest: Array,
    rows: Array,
) -> None:
    """Fill `rows`, in any order, with the nearest by `base` and one more column."""
    width, length, column = uint64(len(lanes)), uint64(len(base)), uint64(column)

    def distance(row: int) -> float:
        return base[row] + (train[column, row] - value) ** 2

    for lane in range(width):
        lanes[lane] = np.inf
    for start in range(uint64(0), length, uint64(_DEPTH) * width):
        for lane in range(width):
            least = lanes[lane]
            for depth in range(_DEPTH):
                least = min(least, distance(uint64(start) + uint64(depth) * width + lane))
            lanes[lane] = least

    # The smallest few of the lanes' minima bound the neighbours' distances.
    for place in range(len(nearest)):
        nearest[place] = np.inf
    for lane in range(width):
        carried = lanes[lane]
        for place in range(len(nearest)):
            nearest[place], carried = min(nearest[place], carried), max(nearest[place], carried)
    limit = nearest[-1] * (1 + 2 * TIE)

    searched = uint64(0)
    for lane in range(width):
        found[searched] = lane
        searched += uint64(lanes[lane] <= limit)
    end = searched
    for at in range(searched):
        for row in range(found[at], length, width):
            found[end] = row
            end += uint64(distance(uint64(row)) <= limit)

    if end - searched == len(rows):
        for at in range(uint64(len(rows))):
            rows[at] = found[searched + at]
        return
    for place in range(len(rows)):
        nearest[place], rows[place] = np.inf, length
    for at in range(searched, end):
        admit(nearest, rows, distance(found[at]), np.int64(found[at]))


@_compiled
def vote_each(y: Array, neighbours: Array, truth: Array, priors: Array) -> Array:
    """`vote` for each row of queries x neighbours."""
    found, votes = np.empty(len(neighbours)), np.zeros(len(priors), np.int64)
    for query in range(len(neighbours)):
        found[query] = vote(y, neighbours[query], votes, truth[query], priors)
    return found


@_inlined
def vote(y: Array, rows: Array, votes: Array, true: int, priors: Array) -> float:
    """The neighbours' mean; or, if there are classes to count, the first of the commonest.

    If the query's `true` class is given, and not -1, it is two numbers in one: the whole part is
    count^2 times the Brier loss of the votes, and the fraction is an eighth of that loss's
    expectation for a class drawn from the priors.
    """
    classes, count, total, best, squares = len(votes), len(rows), 0.0, 0, 0
    if not classes:
        for place in range(count):
            total += y[rows[place]]
        return total / count
    for place in range(count):
        label = int(y[rows[place]])
        total += priors[label]
        squares += 2 * votes[label] + 1
        votes[label] += 1
        best = max(best, votes[label] * classes + classes - 1 - label)
    right = votes[max(true, 0)]
    for place in range(count):
        votes[int(y[rows[place]])] = 0
    if true >= 0:
        by_chance = squares / count**2 - 2 * total / count + 1
        return squares - 2 * count * right + count**2 + by_chance / 8
    return float(classes - 1 - best % classes)
