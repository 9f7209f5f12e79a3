"""The impurity that a decision tree removes by each column. Importing this module loads Numba.

The tree is that of Breiman et al., by Gini's index or the variance. A column's entries are sorted
once and stay in order as nodes divide them, so a level of the tree is one scan. Zeros are never
stored: a cut is found by walking in from either end of a column.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

# Gains this close, relatively, are tied.
_TIE = 1e-10

_compiled = compiled()


@_compiled
def removed_impurity(
    entries: Array,
    starts: Array,
    labels: Array,
    amounts: Array,
    deepest: int,
    least: int,
    seed: int,
) -> Array:
    """`entries` are pairs of a row and the rank of its value, counted outwards from zero.

    Those of column c run from `starts[c]`, by rank; they are reordered. A row's target is its
    amount, at the place of its label in a vector: 1 at its class, or the number itself at 0.
    """
    removed, height = np.zeros(len(starts) - 1), len(labels)
    spans = np.column_stack((np.arange(len(removed)), starts[:-1], starts[1:]))
    totals, side = np.zeros(labels.max() + 1), np.zeros(labels.max() + 1)
    centred, inverses = amounts.copy(), 1 / np.maximum(np.arange(height + 1.0), 1)
    above, spare = np.zeros(height, np.bool_), np.empty((height, 2), entries.dtype)
    waiting, state = [(np.arange(height), spans[starts[:-1] < starts[1:]], 0)], np.uint64(seed)
    while waiting:
        rows, spans, depth = waiting.pop()
        if depth == deepest or len(rows) < 2 * least or _pure(rows, labels, amounts):
            continue
        if len(totals) == 1:
            centred[rows] = amounts[rows] - amounts[rows].mean()
        totals[:] = 0
        for row in rows:
            totals[labels[row]] += centred[row]
        state = _mixed(state, 0)
        node = labels, centred, totals, side, inverses, len(rows), least
        gain, column, first, last, upper = _best_cut(entries, spans, node, state)
        if column < 0:
            continue
        removed[column] += gain
        above[rows] = not upper
        above[entries[first:last, 0]] = upper
        lower_spans, upper_spans = _divided(entries, spans, above, spare)
        children = [
            (rows[~above[rows]], lower_spans, depth + 1),
            (rows[above[rows]], upper_spans, depth + 1),
        ]
        # The smaller goes first, so that few wait.
        waiting.extend(children if len(children[0][0]) > len(children[1][0]) else children[::-1])
    return removed


@_compiled
def _pure(rows: Array, labels: Array, amounts: Array) -> bool:
    return (labels[rows] == labels[rows[0]]).all() and (amounts[rows] == amounts[rows[0]]).all()


@_compiled
def _mixed(state: np.uint64, number: int) -> np.uint64:
    """SplitMix64: a draw that depends on these two alone."""
    value = state + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@_compiled
def _best_cut(
    entries: Array, spans: Array, node: tuple, state: np.uint64
) -> tuple[float, int, int, int, bool]:
    """Its gain and column, the entries that it cuts off, and whether they are the upper ones.

    Of tied cuts, one is drawn.
    """
    labels, amounts, totals, side, inverses, size, least = node
    whole = (totals * totals).sum()
    best, drawn, cut = -1.0, np.uint64(0), (-1, 0, 0, False)
    for place in range(len(spans)):
        column, start, stop = spans[place, 0], spans[place, 1], spans[place, 2]
        for step in (1, -1):
            at, count, own, shared = start if step == 1 else stop - 1, 0, 0.0, 0.0
            while count < stop - start and entries[at, 1] * step < 0:
                row, rank = np.uint64(entries[at, 0]), entries[at, 1]
                label, amount = np.uint64(labels[row]), amounts[row]
                own += amount * (2 * side[label] + amount)
                shared += amount * totals[label]
                side[label] += amount
                at, count = at + step, count + 1
                value = own * inverses[count] + (whole - 2 * shared + own) * inverses[size - count]
                if value < best * (1 - _TIE) or min(count, size - count) < least:
                    continue
                if count < stop - start and entries[at, 1] == rank:
                    continue
                draw = _mixed(_mixed(state, column), count if step == 1 else size - count)
                if value > best * (1 + _TIE) or draw > drawn:
                    first = start if step == 1 else stop - count
                    best, drawn, cut = value, draw, (column, first, first + count, step == -1)
            if count < len(side):
                for back in range(1, count + 1):
                    side[labels[entries[at - back * step, 0]]] = 0
            else:
                side[:] = 0
    return max(best - whole / size, 0.0), cut[0], cut[1], cut[2], cut[3]


@_compiled
def _divided(entries: Array, spans: Array, above: Array, spare: Array) -> tuple[Array, Array]:
    """Put each column's entries of lower rows before the others. Gives both children's spans."""
    lower, upper = spans.copy(), spans.copy()
    pairs, held = entries.view(np.int64).ravel(), spare.view(np.int64).ravel()
    for place in range(len(spans)):
        kept, moved = np.uint64(spans[place, 1]), np.uint64(0)
        for at in range(np.uint64(spans[place, 1]), np.uint64(spans[place, 2])):
            goes = np.uint64(above[np.uint64(entries[at, 0])])
            pairs[kept] = held[moved] = pairs[at]
            kept, moved = kept + np.uint64(1) - goes, moved + goes
        for at in range(moved):
            pairs[kept + np.uint64(at)] = held[at]
        lower[place, 2] = upper[place, 1] = kept
    return lower[lower[:, 1] < lower[:, 2]], upper[upper[:, 1] < upper[:, 2]]
