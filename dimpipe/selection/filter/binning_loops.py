"""Compiled loops over binned values. Importing this module loads Numba."""

import math

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

_compiled = compiled()
# Past this variance of a count, a series gives its expected term to about five digits.
_WIDE_COUNT = 200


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


@_compiled
def information(counts: Array) -> tuple[Array, Array]:
    """From labels x columns x bins: the mutual information, and its mean over shuffled labels.

    The mean is the sum of Vinh, Epps and Bailey (2010).
    """
    labels, cells = counts[:, 0].sum(axis=1), counts.sum(axis=0)
    rows, found, expected = labels.sum(), np.zeros(len(cells)), np.zeros(len(cells))
    for label, table in enumerate(counts):
        for column in range(len(cells)):
            for cell, count in enumerate(table[column]):
                if count:
                    mean = cells[column, cell] / rows * labels[label]
                    found[column] += count * math.log(count / mean)
    present = labels[(labels > 0) & (labels < rows)]
    known = {0: 0.0, rows: 0.0}  # by the size of a cell
    for column in range(len(cells)):
        for size in cells[column]:
            if size not in known:
                known[size] = 0.0
                for label in present:
                    known[size] += _expected_term(size, label, rows)
            expected[column] += known[size]
    return found / rows, expected / rows


@_compiled
def _expected_term(size: int, label: int, rows: int) -> float:
    """The mean of k log(k / its mean), where k is hypergeometric."""
    mean = size / rows * label
    variance = mean * (1 - size / rows) * (rows - label) / (rows - 1)
    if variance > _WIDE_COUNT:
        third = variance * (1 - 2 * size / rows) * (rows - 2 * label) / (rows - 2)
        return variance / (2 * mean) - third / (6 * mean**2) + variance**2 / (4 * mean**3)
    reach = 8 * math.sqrt(variance) + 8
    first = max(0, size + label - rows, int(mean - reach))
    weight, total, terms = 1.0, 0.0, 0.0
    for count in range(first, min(size, label, int(mean + reach)) + 1):
        total += weight
        # The mean of `count - mean` is zero, and taking it off leaves no large terms to cancel.
        terms += weight * (count * math.log(max(count, 1) / mean) - (count - mean))
        weight *= (size - count) / (count + 1) * (label - count) / (rows - size - label + count + 1)
    return terms / total


@_compiled
def merged_bins(bins: Array, sizes: Array, first: int, levels: int) -> Array:
    """A column's bins, which hold `sizes` rows, merged into fewer of about equal counts.

    Bin 0 has the place `first` in the order of values.
    """
    numbers, few = np.empty(len(sizes), np.uint8), np.count_nonzero(sizes) <= levels
    rows = filled = 0
    for place in range(len(sizes)):
        size = sizes[place - first]
        middle = levels * (2 * rows + size) // (2 * len(bins))
        numbers[place - first] = filled if few else middle
        rows, filled = rows + size, filled + (size > 0)
    return numbers[bins]
