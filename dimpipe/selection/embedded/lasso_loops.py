"""Coordinate descent for the lasso, on dense or sparse columns. Importing this module loads Numba.

With several outputs, the penalty is on the length of each column's weights.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array


@compiled(fastmath={"reassoc", "contract"})
def sweep(
    x: tuple[Array, Array, Array],
    columns: Array,
    used: Array,
    moments: tuple[Array, Array, float],
    penalties: Array,
    state: tuple[Array, Array, Array],
) -> float:
    """Give each of these columns its best weights in turn. Returns the largest change in the fit.

    `x` has CSC's values, rows and starts, with no rows if it is dense. `used` is 1 on the rows to
    fit, and `moments` has the columns' means and squares there, and the count. `state` has the
    weights, columns x outputs; the residuals, outputs x rows, which leave out the intercept; and
    their sums, from which that follows.
    """
    (values, rows, starts), (means, squares, count), (weights, residuals, sums) = x, moments, state
    wanted, largest, sparse = np.empty(len(sums)), 0.0, len(rows) > 0
    for column in columns:
        start, stop, length = starts[column], starts[column + 1], 0.0
        for output in range(len(sums)):
            slope = weights[column, output] * squares[column] - means[column] * sums[output]
            if sparse:
                for at in range(start, stop):
                    slope += values[at] * used[rows[at]] * residuals[output, rows[at]]
            else:
                for row in range(stop - start):
                    slope += values[start + row] * used[row] * residuals[output, row]
            wanted[output] = slope
            length += slope * slope
        kept = 0.0
        if squares[column] and length > penalties[column] ** 2:
            kept = (1 - penalties[column] / np.sqrt(length)) / squares[column]
        for output in range(len(sums)):
            change = kept * wanted[output] - weights[column, output]
            if not change:
                continue
            weights[column, output] = kept * wanted[output]
            sums[output] -= change * means[column] * count
            largest = max(largest, change * change * squares[column])
            if sparse:
                for at in range(start, stop):
                    residuals[output, rows[at]] -= change * values[at]
            else:
                for row in range(stop - start):
                    residuals[output, row] -= change * values[start + row]
    return np.sqrt(largest)
