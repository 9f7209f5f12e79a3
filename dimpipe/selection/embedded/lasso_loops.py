"""Coordinate descent for the lasso, on dense or sparse columns. Importing this module loads Numba.

With several outputs, the penalty is on the norm of each column's weights.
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

    `x` is CSC's data, indices and indptr; if it is dense, the indices are empty.
    `used` is 1 on the training rows and 0 on the others.
    `moments` is the columns' means and sums of squares on those rows, and their count.
    `state` is updated: the weights (columns x outputs), the residuals without an intercept
    (outputs x rows), and their sums on the training rows, which give the intercept.
    """
    values, rows, indptr = x
    means, squares, count = moments
    weights, residuals, sums = state
    products, largest, sparse = np.empty(len(sums)), 0.0, len(rows) > 0
    for column in columns:
        start, stop, squared_norm = indptr[column], indptr[column + 1], 0.0
        for output in range(len(sums)):
            product = weights[column, output] * squares[column] - means[column] * sums[output]
            if sparse:
                for at in range(start, stop):
                    product += values[at] * used[rows[at]] * residuals[output, rows[at]]
            else:
                for row in range(stop - start):
                    product += values[start + row] * used[row] * residuals[output, row]
            products[output] = product
            squared_norm += product * product
        factor = 0.0  # by soft thresholding
        if squares[column] and squared_norm > penalties[column] ** 2:
            factor = (1 - penalties[column] / np.sqrt(squared_norm)) / squares[column]
        for output in range(len(sums)):
            change = factor * products[output] - weights[column, output]
            if not change:
                continue
            weights[column, output] = factor * products[output]
            sums[output] -= change * means[column] * count
            largest = max(largest, change * change * squares[column])
            if sparse:
                for at in range(start, stop):
                    residuals[output, rows[at]] -= change * values[at]
            else:
                for row in range(stop - start):
                    residuals[output, row] -= change * values[start + row]
    return np.sqrt(largest)
