"""Compiled loops over CSR blocks. Importing this module loads Numba, so callers wait until needed.

SciPy has `times` and `transposed_times` too, but built without wide vector instructions.
"""

import numpy as np

from dimpipe.arrays import strips
from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array, Matrix, unsigned

Parts = tuple[Array, Array, Array]
"""The data, indices and indptr of a CSR matrix."""

# Reordering sums lets the loops vectorise; NaN and infinity keep their meaning.
_compiled = compiled(fastmath={"reassoc", "contract"})
# A matrix is made symmetric this many columns at a time, so that they stay in the cache.
_STRIP = 16
_STRIP_ENTRIES, _ENTRIES_PER_LINE, _STRIP_COLUMNS = 2**16, 16, 16


def times(matrix: Matrix, factor: Array) -> Array:
    """`matrix @ factor`, in the precision of `factor`."""
    if _suits_strips(matrix, factor):
        return strips.product(matrix, factor, transposed=False)
    product = np.zeros((matrix.shape[0], factor.shape[1]), factor.dtype)
    _gather(*_parts(matrix, factor), np.ascontiguousarray(factor), product)
    return product


def transposed_times(matrix: Matrix, factor: Array) -> Array:
    """`matrix.T @ factor`, in the precision of `factor`."""
    if _suits_strips(matrix, factor):
        return strips.product(matrix, factor, transposed=True)
    product = np.zeros((matrix.shape[1], factor.shape[1]), factor.dtype)
    _scatter(*_parts(matrix, factor), np.ascontiguousarray(factor), product)
    return product


def _suits_strips(matrix: Matrix, factor: Array) -> bool:
    """Whether there is enough work to repay padded copies of the factor and the product."""
    least = max(_STRIP_ENTRIES, _ENTRIES_PER_LINE * max(matrix.shape))
    return matrix.nnz >= least and factor.shape[1] >= _STRIP_COLUMNS


def inner_products(matrix: Matrix) -> Array:
    """`matrix.T @ matrix`, dense, in float64."""
    product = np.zeros((matrix.shape[1],) * 2)
    _inner_products(*_parts(matrix, product), product)
    return product


def mean_and_squares(matrix: Matrix, weights: Array | None) -> tuple[Array, Array, Array]:
    """Each column's mean, as an origin and a small offset, and its sum of squares about that."""
    # Rows that all weigh the same are quicker to take as one run of entries.
    runs = matrix.indptr[[0, -1]] if weights is None else matrix.indptr
    return _mean_and_squares(matrix.data, unsigned(matrix.indices), runs, weights, *matrix.shape)


def _parts(matrix: Matrix, like: Array) -> Parts:
    values = matrix.data.astype(like.dtype, copy=False)
    return values, unsigned(matrix.indices), matrix.indptr


@_compiled
def _gather(data: Array, indices: Array, indptr: Array, factor: Array, product: Array) -> None:
    width = factor.shape[1]
    for row in range(len(indptr) - 1):
        at, stop = indptr[row], indptr[row + 1]
        # Four entries at a time, so that their cache misses overlap.
        while at + 4 <= stop:
            a, b, c, d = data[at], data[at + 1], data[at + 2], data[at + 3]
            i, j, k, m = indices[at], indices[at + 1], indices[at + 2], indices[at + 3]
            for column in range(width):
                first = a * factor[i, column] + b * factor[j, column]
                product[row, column] += first + c * factor[k, column] + d * factor[m, column]
            at += 4
        for rest in range(at, stop):
            value, i = data[rest], indices[rest]
            for column in range(width):
                product[row, column] += value * factor[i, column]


@_compiled
def _scatter(data: Array, indices: Array, indptr: Array, factor: Array, product: Array) -> None:
    width = factor.shape[1]
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            value, target = data[at], indices[at]
            for column in range(width):
                product[target, column] += value * factor[row, column]


@_compiled
def _inner_products(data: Array, indices: Array, indptr: Array, product: Array) -> None:
    # Each pair is added on one side of the diagonal, and the sides are summed afterwards.
    for row in range(len(indptr) - 1):
        for first in range(indptr[row], indptr[row + 1]):
            value, line = data[first], product[indices[first]]
            for second in range(first, indptr[row + 1]):
                line[indices[second]] += value * data[second]
    for left in range(0, len(product), _STRIP):
        for i in range(left, len(product)):
            for j in range(left, min(left + _STRIP, i)):
                product[i, j] = product[j, i] = product[i, j] + product[j, i]


@_compiled
def _mean_and_squares(
    data: Array, indices: Array, indptr: Array, weights: Array | None, rows: int, width: int
) -> tuple[Array, Array, Array]:
    mean, count = np.zeros(width), 0.0
    for row in range(len(indptr) - 1):
        weight = 1.0 if weights is None else weights[row]
        count += rows if weights is None else weight
        for at in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            mean[indices[at]] += weight * data[at]
    mean /= count
    sums, squares, stored = np.zeros(width), np.zeros(width), np.zeros(width)
    for row in range(len(indptr) - 1):
        weight = 1.0 if weights is None else weights[row]
        for at in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = indices[at]
            deviation = data[at] - mean[column]
            sums[column] += weight * deviation
            squares[column] += weight * deviation**2
            stored[column] += weight
    zeros = count - stored  # exactly 0 for a full column, whose sum ran in the same order
    offset = (sums - zeros * mean) / count
    return mean, offset, squares + zeros * mean**2 - count * offset**2


def sparse_products(rows: Matrix, columns: Matrix, out: Array) -> None:
    """`rows @ columns`, dense, in `out`."""
    _products(_parts(rows, out), _parts(columns, out), out)


def sparse_manhattan(rows: Matrix, columns: Matrix, out: Array) -> None:
    """The Manhattan distance from each row of `rows` to each column of `columns`, in `out`.

    |x - y| is |x| + |y|, less twice the smaller where the two have the same sign. So only the
    entries that both have need a visit.
    """
    _overlaps(_parts(rows, out), _parts(columns, out), abs(columns).sum(axis=0, dtype=float), out)


@_compiled
def _products(rows: Parts, columns: Parts, out: Array) -> None:
    (data, indices, indptr), (values, points, starts) = rows, columns
    for row in range(len(out)):
        sums = out[row]
        sums[:] = 0
        for at in range(indptr[row], indptr[row + 1]):
            value, span = data[at], slice(starts[indices[at]], starts[indices[at] + 1])
            theirs, targets = values[span], points[span]
            for entry in range(len(targets)):
                sums[targets[entry]] += value * theirs[entry]


@_compiled
def _overlaps(rows: Parts, columns: Parts, lengths: Array, out: Array) -> None:
    (data, indices, indptr), (values, points, starts) = rows, columns
    for row in range(len(out)):
        sums, length = lengths.copy(), 0.0
        for at in range(indptr[row], indptr[row + 1]):
            size, sign = abs(np.float64(data[at])), np.sign(data[at])
            span = slice(starts[indices[at]], starts[indices[at] + 1])
            theirs, targets = values[span], points[span]
            length += size
            for entry in range(len(targets)):
                sums[targets[entry]] -= 2 * min(size, max(sign * theirs[entry], 0.0))
        for point in range(len(sums)):
            out[row, point] = max(sums[point] + length, 0.0)
