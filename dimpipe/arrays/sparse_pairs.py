"""A value for each pair of rows of two sparse matrices. Importing this module loads Numba.

The second matrix is given transposed, so that only the pairs that share a column are visited.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array, Matrix

Parts = tuple[Array, Array, Array]

_compiled = compiled(fastmath={"reassoc", "contract"})


def sparse_products(rows: Matrix, columns: Matrix, out: Array) -> None:
    _products(_parts(rows, out), _parts(columns, out), out)


def sparse_manhattan(rows: Matrix, columns: Matrix, out: Array) -> None:
    """|x - y| is |x| + |y|, less twice the smaller where the two have the same sign."""
    _overlaps(_parts(rows, out), _parts(columns, out), abs(columns).sum(axis=0, dtype=float), out)


def _parts(matrix: Matrix, out: Array) -> Parts:
    # Unsigned indices spare Numba a test for negative ones at every entry.
    indices = matrix.indices.view(f"u{matrix.indices.itemsize}")
    return matrix.data.astype(out.dtype, copy=False), indices, matrix.indptr


@_compiled
def _products(rows: Parts, columns: Parts, out: Array) -> None:
    (data, indices, indptr), (values, points, starts) = rows, columns
    for row in range(len(out)):
        sums = out[row]
        sums[:] = 0
        for at in range(indptr[row], indptr[row + 1]):
            value, span = data[at], slice(starts[indices[at]], starts[indices[at] + 1])
            theirs, places = values[span], points[span]
            for entry in range(len(places)):
                sums[places[entry]] += value * theirs[entry]


@_compiled
def _overlaps(rows: Parts, columns: Parts, lengths: Array, out: Array) -> None:
    (data, indices, indptr), (values, points, starts) = rows, columns
    for row in range(len(out)):
        sums, length = lengths.copy(), 0.0
        for at in range(indptr[row], indptr[row + 1]):
            size, sign = abs(np.float64(data[at])), np.sign(data[at])
            span = slice(starts[indices[at]], starts[indices[at] + 1])
            theirs, places = values[span], points[span]
            length += size
            for entry in range(len(places)):
                sums[places[entry]] -= 2 * min(size, max(sign * theirs[entry], 0.0))
        for point in range(len(sums)):
            out[row, point] = max(sums[point] + length, 0.0)
