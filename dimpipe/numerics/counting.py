"""Compiled loops over binned values. Importing this module loads Numba."""

import numpy as np

from dimpipe.numerics.arrays import Array
from dimpipe.numerics.compiling import compiled

_compiled = compiled()


@_compiled
def bin_numbers(values: Array, edges: Array) -> Array:
    """How many of its column's edges each value is above. `edges` is edges x columns."""
    bins = np.zeros(values.shape, np.uint8)
    for row in range(len(values)):
        found, given = bins[row], values[row]
        for edge in edges:
            for column in range(len(given)):
                found[column] += np.uint8(given[column] > edge[column])
    return bins


@_compiled
def count_bins(bins: Array, labels: Array, counts: Array) -> None:
    """Add to `counts[label, column, bin]`."""
    for row in range(len(bins)):
        table = counts[labels[row]]
        for column in range(bins.shape[1]):
            table[column, bins[row, column]] += 1


@_compiled
def split_cells(cells: Array, bins: Array, span: int) -> Array:
    """Number from 0 the distinct pairs of a row's cell and its bin, which is below `span`."""
    numbers = np.full((cells.max() + 1) * span, -1, np.int32)
    split, count = np.empty(len(cells), np.int32), 0
    for row in range(len(cells)):
        pair = cells[row] * span + bins[row]
        if numbers[pair] < 0:
            numbers[pair] = count
            count += 1
        split[row] = numbers[pair]
    return split
