"""Compiled loops over binned values. Importing this module loads Numba."""

import math

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

_compiled = compiled()
# Past this variance of a count, Taylor's series gives its expected term to about five digits.
_WIDE_COUNT = 200
# With so few bins, so many columns and so many rows of a label, comparing beats counting by cell.
_FEW_BINS, _MANY_COLUMNS, _MANY_ROWS = 16, 128, 32
_ROWS_IN_A_BYTE = 252
# An edge lies this share of the way to the next value, because a later pass may compute the value
# at the edge again, with other rounding.
_EDGE_MARGIN = 2.0**-8


@_compiled
def fill_quantile_edges(ordered: Array, edges: Array) -> None:
    """Fill in `edges` (edges x columns, all infinity) from each column's sorted values."""
    n_bins = len(edges) + 1
    distinct, ranks = np.empty_like(ordered[0]), np.empty(ordered.shape[1], np.int64)
    for column, values in enumerate(ordered):
        last, length = 0, len(values)
        while length and np.isnan(values[length - 1]):  # gaps sort last
            length -= 1
        if not length:
            continue
        for at, value in enumerate(values[:length]):
            if at > 0 and value != values[at - 1]:
                last += 1
            distinct[last], ranks[at] = value, last
        ends = np.arange(last + 1)  # the rank of the value that ends each bin
        if last >= n_bins:
            ends = ranks[np.arange(1, n_bins) * length // n_bins - 1]
            # A value that fills a whole bin gets an edge just below it too, so that smaller values
            # do not share its bin.
            ends[:-1] -= np.where(ends[:-1] == ends[1:], 1, 0)
            ends = np.unique(np.clip(ends, 0, last - 1))
        # Spare edges go at the sample's maximum and then just below its minimum, so that values
        # which the sample missed get bins of their own.
        used = min(len(ends), len(edges))
        for edge in range(used):
            value, following = distinct[ends[edge]], distinct[min(ends[edge] + 1, last)]
            edges[edge, column] = value + (following - value) * _EDGE_MARGIN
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
    """The bins of stored entries, rotated so that zero is in bin 0 and the matrix stays sparse.

    The bins below that of zero take the highest numbers.
    """
    bins = np.empty(len(values), np.int32)
    for at, column in enumerate(columns):
        number = 0
        for edge in range(len(edges)):
            number += np.int64(values[at] > edges[edge, column]) - (edges[edge, column] < 0)
        bins[at] = number if number >= 0 else number + len(edges) + 1
    return bins


@_compiled
def count_sparse_bins(
    bins: Array, columns: Array, indptr: Array, labels: Array, counts: Array
) -> None:
    """`count_bins` for CSR: every row is counted in bin 0, and stored entries are then moved."""
    sizes = np.bincount(labels)
    for label in range(len(sizes)):
        counts[label, :, 0] += sizes[label]
    for row in range(len(labels)):
        table = counts[labels[row]]
        for at in range(indptr[row], indptr[row + 1]):
            table[columns[at], 0] -= 1
            table[columns[at], bins[at]] += 1


@_compiled
def count_bins(bins: Array, labels: Array, counts: Array) -> None:
    """Add these rows to the contingency tables `counts[label, column, bin]`."""
    n_labels, width, n_bins = counts.shape
    if n_bins <= _FEW_BINS and width >= _MANY_COLUMNS and len(bins) >= _MANY_ROWS * n_labels:
        _count_by_comparing(bins, labels, counts)
        return
    for row in range(len(bins)):
        table = counts[labels[row]]
        for column in range(bins.shape[1]):
            table[column, bins[row, column]] += 1


@_compiled
def _count_by_comparing(bins: Array, labels: Array, counts: Array) -> None:
    """Count, in bytes, how many rows lie over each bin: a vector instruction does 32 columns."""
    n_labels, width, n_bins = counts.shape
    over = np.empty((n_bins - 1, width), np.uint8)
    totals = np.empty((n_bins + 1, width), np.int32)
    for label in range(n_labels):
        rows = np.flatnonzero(labels == label)
        whole = len(rows) - len(rows) % 4
        totals[:] = 0
        totals[0] = whole
        for start in range(0, whole, _ROWS_IN_A_BYTE):
            over[:] = 0
            for at in range(start, min(start + _ROWS_IN_A_BYTE, whole), 4):
                a, b, c, d = (
                    bins[rows[at]],
                    bins[rows[at + 1]],
                    bins[rows[at + 2]],
                    bins[rows[at + 3]],
                )
                for number in range(n_bins - 1):
                    line, edge = over[number], np.uint8(number)
                    for j in range(width):
                        line[j] += np.uint8(
                            (a[j] > edge) + (b[j] > edge) + (c[j] > edge) + (d[j] > edge)
                        )
            for number in range(n_bins - 1):
                for j in range(width):
                    totals[number + 1, j] += over[number, j]
        for j in range(width):
            for number in range(n_bins):
                counts[label, j, number] += totals[number, j] - totals[number + 1, j]
            for row in rows[whole:]:
                counts[label, j, bins[row, j]] += 1


@_compiled
def split_cells(cells: Array, bins: Array, n_bins: int) -> Array:
    """Split each row's cell by one more column's bins. The cells in use are numbered from 0."""
    numbers = np.full((cells.max() + 1) * n_bins, -1, np.int32)
    split, count = np.empty(len(cells), np.int32), 0
    for row in range(len(cells)):
        pair = cells[row] * n_bins + bins[row]
        if numbers[pair] < 0:
            numbers[pair] = count
            count += 1
        split[row] = numbers[pair]
    return split


@_compiled
def information_and_expected(counts: Array) -> tuple[Array, Array]:
    """Each column's mutual information, and its expected value if the labels were shuffled.

    `counts` is labels x columns x bins. The expectation is that of Vinh, Epps and Bailey (2010).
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
    known = {0: 0.0, rows: 0.0}  # a cell's expected terms, by its size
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
    """E[k log(k / E[k])], for the k rows of a label of this count that fall in a cell."""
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
        # From one hypergeometric probability to the next.
        weight *= (size - count) / (count + 1) * (label - count) / (rows - size - label + count + 1)
    return terms / total


@_compiled
def merged_bins(bins: Array, n_bins: int, first: int, n_merged: int) -> Array:
    """One column's bins, merged with their neighbours into `n_merged` of about equal counts.

    In the order of the values, bin 0 comes at position `first`: see `sparse_bin_numbers`.
    """
    sizes = np.zeros(n_bins, np.int64)
    for number in bins:
        sizes[number] += 1
    merged = np.empty(n_bins, np.uint8)
    keep_all = np.count_nonzero(sizes) <= n_merged
    rows_before = bins_before = 0
    for position in range(n_bins):
        size = sizes[position - first]
        by_middle_row = n_merged * (2 * rows_before + size) // (2 * len(bins))
        merged[position - first] = bins_before if keep_all else by_middle_row
        rows_before += size
        bins_before += min(size, 1)
    return merged[bins]
