"""Compiled loops over binned values. Importing this module loads Numba."""

import numpy as np

from dimpipe.numerics.arrays import Array
from dimpipe.numerics.compiling import compiled

_compiled = compiled()


@_compiled
def equal_count_edges(ordered: Array, edges: Array) -> None:
    """Fill in edges x columns, which start as infinity, from each column's sorted values."""
    count, length = len(edges) + 1, ordered.shape[1]
    distinct, places = np.empty_like(ordered[0]), np.empty(length, np.int64)
    for column, values in enumerate(ordered):
        last = 0
        for at, value in enumerate(values):
            last += at > 0 and value != values[at - 1]
            distinct[last], places[at] = value, last
        ends = np.arange(last + 1)
        if last >= count:
            ends = places[np.arange(1, count) * length // count - 1]
            # A value that fills a bin gets an edge below it too, or it would hide smaller ones.
            ends[:-1] -= ends[:-1] == ends[1:]
            ends = np.unique(np.clip(ends, 0, last - 1))
        # Spare edges set apart any larger value that the sample missed, and then any smaller.
        used = min(len(ends), len(edges))
        edges[:used, column] = distinct[ends[:used]]
        if used < len(edges):
            edges[used, column] = np.nextafter(values[0], edges.dtype.type(-np.inf))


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
def sparse_bin_numbers(values: Array, columns: Array, edges: Array) -> Array:
    """The same for stored entries, counted round from the bin of zero, so that zero stays zero."""
    bins = np.empty(len(values), np.int32)
    for at, column in enumerate(columns):
        number = 0
        for edge in range(len(edges)):
            number += np.int64(values[at] > edges[edge, column]) - (edges[edge, column] < 0)
        bins[at] = number + (number < 0) * (len(edges) + 1)
    return bins


@_compiled
def count_sparse_bins(
    bins: Array, columns: Array, starts: Array, labels: Array, counts: Array
) -> None:
    """As `count_bins`, for the three arrays of CSR."""
    sizes = np.bincount(labels)
    for label in range(len(sizes)):
        counts[label, :, 0] += sizes[label]
    for row in range(len(labels)):
        table = counts[labels[row]]
        for at in range(starts[row], starts[row + 1]):
            table[columns[at], 0] -= 1
            table[columns[at], bins[at]] += 1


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
