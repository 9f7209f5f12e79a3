"""Coordinate descent for the lasso, on dense or sparse columns. Importing this module loads Numba.

The penalty is on the norm of each variable's weights, over its features and the outputs.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array


@compiled(fastmath={"reassoc", "contract"})
def sweep(
    x: tuple[Array, Array, Array, Array],
    chosen: Array,
    used: Array,
    moments: tuple[Array, Array, float],
    penalty: tuple[Array, Array, Array],
    state: tuple[Array, Array, Array],
) -> float:
    """Give each of these variables better weights in turn. Returns the largest change in the fit.

    `x` is CSC's data and indices, and where each column starts and stops. Dense has no indices.
    `used` is 1 on the training rows and 0 on the others.
    `moments` is the columns' means and curvatures on those rows, and their count. A numeric
    column's curvature is its sum of squares, so it gets its best weights.
    `penalty` is `Variables.starts`, each variable's penalty, and each column's factor in the norm.
    `state` is updated: the weights (columns x outputs), the residuals without an intercept
    (outputs x rows), and their sums on the training rows, which give the intercept.
    """
    values, rows, firsts, ends = x
    means, curvatures, count = moments
    starts, penalties, factors = penalty
    weights, residuals, sums = state
    widest = 0
    for variable in chosen:
        widest = max(widest, starts[variable + 1] - starts[variable])
    products, largest, sparse = np.empty((widest, len(sums))), 0.0, len(rows) > 0
    for variable in chosen:
        first, squared_norm = starts[variable], 0.0
        for column in range(first, starts[variable + 1]):
            start, stop = firsts[column], ends[column]
            for output in range(len(sums)):
                product = weights[column, output] * curvatures[column]
                product -= means[column] * sums[output]
                if sparse:
                    for at in range(start, stop):
                        product += values[at] * used[rows[at]] * residuals[output, rows[at]]
                else:
                    for row in range(stop - start):
                        product += values[start + row] * used[row] * residuals[output, row]
                products[column - first, output] = product
                if curvatures[column]:
                    squared_norm += (product / factors[column]) ** 2
        kept = 0.0  # by soft thresholding
        if squared_norm > penalties[variable] ** 2:
            kept = 1 - penalties[variable] / np.sqrt(squared_norm)
        for column in range(first, starts[variable + 1]):
            start, stop = firsts[column], ends[column]
            factor = kept / curvatures[column] if curvatures[column] else 0.0
            for output in range(len(sums)):
                weight = factor * products[column - first, output]
                change = weight - weights[column, output]
                if not change:
                    continue
                weights[column, output] = weight
                sums[output] -= change * means[column] * count
                largest = max(largest, change * change * curvatures[column])
                if sparse:
                    for at in range(start, stop):
                        residuals[output, rows[at]] -= change * values[at]
                else:
                    for row in range(stop - start):
                        residuals[output, row] -= change * values[start + row]
    return np.sqrt(largest)


@compiled(fastmath={"contract"})
def sums_and_squares(x: Array, ones: Array, used: Array) -> tuple[Array, Array]:
    """`ones @ x` and `used @ x**2`, reading row-major values once."""
    sums, squares = np.zeros((len(ones), x.shape[1])), np.zeros((len(ones), x.shape[1]))
    whole = len(x) - len(x) % 4
    # Four rows at a time, so that the totals are loaded and stored less often.
    for row in range(0, whole, 4):
        a, b, c, d = x[row], x[row + 1], x[row + 2], x[row + 3]
        for fit in range(len(ones)):
            total, (p, q, r, s) = sums[fit], ones[fit, row : row + 4]
            for at in range(len(total)):
                total[at] += p * a[at] + q * b[at] + r * c[at] + s * d[at]
            total, (p, q, r, s) = squares[fit], used[fit, row : row + 4]
            for at in range(len(total)):
                total[at] += p * a[at] ** 2 + q * b[at] ** 2 + r * c[at] ** 2 + s * d[at] ** 2
    for row in range(whole, len(x)):
        for fit in range(len(ones)):
            for at, value in enumerate(x[row]):
                sums[fit, at] += ones[fit, row] * value
                squares[fit, at] += used[fit, row] * value**2
    return sums, squares
