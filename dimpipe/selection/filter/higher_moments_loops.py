"""Compiled loops for each column's extremes and sums of powers. Importing this loads Numba.

`extremes` has four rows: the least value, the next least, the next greatest and the greatest.
`origin` is a value near the column's mean, so that no digits cancel in the sums.
`powers` has five rows: sums of `(x - origin) / range` to the powers 1 to 5, which cannot overflow.
`products` has a row for each label: the sum of `x - origin` times each row's weight.
`label_weights` is the total weight of each label's rows.
`copies` is how many times each row counts in `powers`; for None, Numba compiles that code away.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

_compiled = compiled(error_model="numpy")
_inlined = compiled(error_model="numpy", inline="always")
_TINY = np.finfo(float).tiny


@_inlined
def _with_value(
    low: float, next_low: float, next_high: float, high: float, value: float
) -> tuple[float, float, float, float]:
    """One column's four extremes, once it has this value too."""
    larger = max(value, low) if value != low else next_low
    smaller = min(value, high) if value != high else next_high
    return min(value, low), min(next_low, larger), max(next_high, smaller), max(value, high)


@_inlined
def _update_extremes(ends: Array, value: float) -> None:
    ends[0], ends[1], ends[2], ends[3] = _with_value(ends[0], ends[1], ends[2], ends[3], value)


@_inlined
def _inverse_range(low: float, high: float) -> float:
    return 1 / max(high - low, _TINY)


@_compiled
def _no_extremes(width: int) -> Array:
    extremes = np.full((4, width), np.inf)
    extremes[2:] = -np.inf
    return extremes


@_compiled
def of_dense(
    values: Array, labels: Array, weights: Array, copies: Array | None, products: Array
) -> tuple[Array, Array, Array]:
    """The extremes, origin and powers of dense rows. It also adds to `products`."""
    height, width = values.shape
    extremes, origin, powers = _no_extremes(width), np.zeros(width), np.zeros((5, width))
    low, next_low, next_high, high = extremes[0], extremes[1], extremes[2], extremes[3]
    start, count = values[0].astype(np.float64), 0.0
    for row in range(height):
        given, times = values[row], 1.0 if copies is None else copies[row]
        count += times
        for at in range(width):
            value = np.float64(given[at])
            origin[at] += times * (value - start[at])
            low[at], next_low[at], next_high[at], high[at] = _with_value(
                low[at], next_low[at], next_high[at], high[at], value
            )
    inverse = np.empty(width)
    for at in range(width):
        origin[at] = start[at] + origin[at] / count
        inverse[at] = _inverse_range(low[at], high[at])
    first, second, third, fourth, fifth = powers[0], powers[1], powers[2], powers[3], powers[4]
    for row in range(height):
        given, own, weight = values[row], products[labels[row]], weights[row]
        times = 1.0 if copies is None else copies[row]
        for at in range(width):
            own[at] += weight * (given[at] - origin[at])
        for at in range(width):
            value = (given[at] - origin[at]) * inverse[at]
            square = value * value
            first[at] += times * value
            second[at] += times * square
            third[at] += times * square * value
            fourth[at] += times * square * square
            fifth[at] += times * square * square * value
    return extremes, origin, powers


@_compiled
def of_sparse(
    values: Array,
    indices: Array,
    indptr: Array,
    labels: Array,
    weights: Array,
    copies: Array | None,
    products: Array,
) -> tuple[Array, Array, Array]:
    """`of_dense` for CSR. A column with any zero has its origin there, so zeros add nothing."""
    height, width = len(labels), products.shape[1]
    # Entries jump between columns, so each column's numbers are kept together for the cache:
    # in `sums`, its five powers, then its origin and the inverse of its range.
    ends, stored = _no_extremes(width).T.copy(), np.zeros(width, np.int32)
    for at in range(len(values)):
        _update_extremes(ends[indices[at]], np.float64(values[at]))
        stored[indices[at]] += 1
    origin, sums = np.zeros(width), np.zeros((width, 7))
    for column in range(width):
        if stored[column] < height:
            _update_extremes(ends[column], 0.0)
        else:
            origin[column] = ends[column, 0] / 2 + ends[column, 3] / 2
        sums[column, 5] = origin[column]
        sums[column, 6] = _inverse_range(ends[column, 0], ends[column, 3])
    for row in range(height):
        own, weight = products[labels[row]], weights[row]
        times = 1.0 if copies is None else copies[row]
        for at in range(indptr[row], indptr[row + 1]):
            column = indices[at]
            deviation = values[at] - sums[column, 5]
            own[column] += weight * deviation
            value = deviation * sums[column, 6]
            power = times * value
            for order in range(5):
                sums[column, order] += power
                power *= value
    return ends.T.copy(), origin, sums[:, :5].T.copy()


@_inlined
def _add_shifted(sums: Array, count: float, scale: float, shift: float, total: Array) -> None:
    """Add to `total` the sums of the powers of `scale * x + shift`, given those of x."""
    # The binomial theorem, in Horner's form.
    a, b, c = sums[0] * scale, sums[1] * scale**2, sums[2] * scale**3
    d, e = sums[3] * scale**4, sums[4] * scale**5
    moved = count * shift
    total[0] += a + moved
    total[1] += b + shift * (2 * a + moved)
    total[2] += c + shift * (3 * b + shift * (3 * a + moved))
    total[3] += d + shift * (4 * c + shift * (6 * b + shift * (4 * a + moved)))
    total[4] += e + shift * (5 * d + shift * (10 * c + shift * (10 * b + shift * (5 * a + moved))))


@_compiled
def merge(
    own: tuple[Array, ...], count: float, other: tuple[Array, ...], other_count: float
) -> None:
    """Merge the summary `other` into `own`, about a new origin and in units of the new range."""
    extremes, origin, powers, products, weights = own
    other_extremes, other_origin, other_powers, other_products, other_weights = other
    total, share = np.empty(5), other_count / (count + other_count)
    shifts, other_shifts = np.empty(len(origin)), np.empty(len(origin))
    for at in range(len(origin)):
        ends, other_ends = extremes[:, at], other_extremes[:, at]
        span, other_span = ends[3] - ends[0], other_ends[3] - other_ends[0]
        for value in other_ends:
            if np.isfinite(value):
                _update_extremes(ends, value)
        inverse = _inverse_range(ends[0], ends[3])
        middle = origin[at] + share * (other_origin[at] - origin[at])
        shifts[at], other_shifts[at] = origin[at] - middle, other_origin[at] - middle
        total[:] = 0
        _add_shifted(powers[:, at], count, span * inverse, shifts[at] * inverse, total)
        shift = other_shifts[at] * inverse
        _add_shifted(other_powers[:, at], other_count, other_span * inverse, shift, total)
        origin[at] = middle
        for order in range(5):
            powers[order, at] = total[order]
    for label in range(len(weights)):
        row, other_row = products[label], other_products[label]
        weight, other_weight = weights[label], other_weights[label]
        for at in range(len(origin)):
            row[at] += other_row[at] + weight * shifts[at] + other_weight * other_shifts[at]
        weights[label] += other_weight


@_compiled
def central_moments(powers: Array, count: float) -> Array:
    """The first five central moments, in units of the range."""
    moments = np.zeros_like(powers)
    for at in range(powers.shape[1]):
        _add_shifted(powers[:, at], count, 1.0, -powers[0, at] / count, moments[:, at])
    return moments / count
