"""How unlikely a column's sums are, given its distribution. Importing this module loads Numba.

The mean of n draws reaches m with a probability near exp(-n I(m)), where I is Cramer's rate
function. So the deviance, 2 n I(m), is near chi-square even where n m^2 is far from it. For a
binary column it is the G statistic.

The column's distribution is replaced by one on four values, its Lobatto quadrature, which has the
same extremes and first five moments. Of all such distributions that has the largest moment
generating function (Markov and Krein), so it can only understate I.

A `summary` is one column of `HigherMoments.standardized`.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

_compiled = compiled(error_model="numpy")
# A relative spread below this, of the values between the extremes, is only rounding.
_NEGLIGIBLE = 1e-9
_TOLERANCE = 1e-12
_MAX_ITER = 100


@_compiled
def quadrature(summary: Array) -> tuple[Array, Array]:
    """The four nodes of the Lobatto quadrature, in order, and their weights."""
    low, high, third, fourth, fifth = summary
    nodes, weights = np.array([low, 0.0, 0.0, high]), np.zeros(4)
    # The inner nodes are the Gauss quadrature of the distribution times (x - low) (high - x).
    total, product = low + high, low * high
    mass = -product - 1
    if mass > -_NEGLIGIBLE * product:
        mean = (total - third) / mass
        square = (total * third - fourth - product) / mass
        cube = (total * fourth - fifth - product * third) / mass
        variance = square - mean**2
        nodes[1:3], weights[1:3] = mean, 0.5
        if variance > _NEGLIGIBLE * (1 + square):
            center = (cube - 3 * mean * square + 2 * mean**3) / (2 * variance)
            radius = np.sqrt(center**2 + variance)
            nodes[1], nodes[2] = mean + center - radius, mean + center + radius
            weights[1], weights[2] = (1 + center / radius) / 2, (1 - center / radius) / 2
        for at in (1, 2):
            if low < nodes[at] < high:
                weights[at] *= mass / ((nodes[at] - low) * (high - nodes[at]))
            else:
                nodes[at] = weights[at] = 0
    # The outer weights make the total 1 and the mean 0.
    inner = weights[1] + weights[2]
    moment = weights[1] * nodes[1] + weights[2] * nodes[2]
    weights[3] = max((-low * (1 - inner) - moment) / (high - low), _TOLERANCE)
    weights[0] = max(1 - inner - weights[3], _TOLERANCE)
    return nodes, weights


@compiled(error_model="numpy", allocates=False)
def _cumulants(nodes: Array, weights: Array, tilt: float) -> tuple[float, float, float]:
    """The cumulant generating function at `tilt`, and its first two derivatives."""
    end = nodes[3] if tilt > 0 else nodes[0]  # measured from here, no exponential overflows
    total = first = second = 0.0
    for at in range(4):
        if weights[at] > 0:
            gap = nodes[at] - end
            term = weights[at] * np.exp(tilt * gap) if gap else weights[at]
            total += term
            first += term * gap
            second += term * gap * gap
    first /= total
    return tilt * end + np.log(total), end + first, second / total - first**2


@compiled(error_model="numpy", allocates=False)
def _rate(nodes: Array, weights: Array, factors: Array, shares: Array, mean: float) -> float:
    """I(mean), where each draw is multiplied by one of `factors`, in these shares of the rows."""
    sign, largest = np.sign(mean), 0.0
    if sign == 0:
        return 0.0
    for factor in factors:
        largest = max(largest, sign * factor * nodes[0], sign * factor * nodes[3])
    # I is the maximum over tilts of `value`. Newton's method starts from the tilt of Bennett's
    # inequality, and bisects whenever it would leave the bracket from `low` to `high`.
    tilt = np.log1p(abs(mean) * largest) / largest
    low, high, best = 0.0, np.inf, 0.0
    for _ in range(_MAX_ITER):
        value, slope, curvature = tilt * abs(mean), abs(mean), 0.0
        for at in range(len(factors)):
            factor = sign * factors[at]
            cumulant, first, second = _cumulants(nodes, weights, tilt * factor)
            value -= shares[at] * cumulant
            slope -= shares[at] * factor * first
            curvature += shares[at] * factor**2 * second
        best = max(best, value)
        if slope**2 <= _TOLERANCE * curvature * best or abs(slope) <= _TOLERANCE * abs(mean):
            break
        low, high = (tilt, high) if slope > 0 else (low, tilt)
        newton, limit = tilt + slope / curvature, min(high, 4 * tilt)
        tilt = newton if low < newton < limit else (low + limit) / 2
    return best


@_compiled
def of_classes(summaries: Array, steps: Array, class_sums: Array, counts: Array) -> Array:
    """Each column's deviance, from its sum in each class. Columns lie along the first axes."""
    deviances, one = np.zeros(len(steps)), np.ones(1)
    for column in range(len(steps)):
        nodes, weights = quadrature(summaries[column])
        sums = class_sums[column].copy()
        # Yates's correction: half a step goes from the highest class to the lowest.
        top, bottom = np.argmax(sums / np.sqrt(counts)), np.argmin(sums / np.sqrt(counts))
        sums[top] = max(sums[top] - steps[column] / 2, 0)
        sums[bottom] = min(sums[bottom] + steps[column] / 2, 0)
        for label, count in enumerate(counts):
            mean = sums[label] / count
            if mean <= nodes[0] * (1 - _TOLERANCE):  # all at the minimum, as is usual if sparse
                deviances[column] -= 2 * count * np.log(weights[0])
            else:
                deviances[column] += 2 * count * _rate(nodes, weights, one, one, mean)
    return deviances


@_compiled
def of_weighted_classes(summaries: Array, means: Array, factors: Array, rows: Array) -> Array:
    """Each column's deviance, from its weighted mean in each class.

    In a class, so many `rows` have each of its `factors` as their weight over the mean one.
    """
    deviances = np.zeros(len(means))
    for column in range(len(means)):
        nodes, weights = quadrature(summaries[column])
        for label, mean in enumerate(means[column]):
            count, inside = rows[label].sum(), min(max(mean, nodes[0]), nodes[3])
            rate = _rate(nodes, weights, factors[label], rows[label] / count, inside)
            deviances[column] += 2 * count * rate
    return deviances


@_compiled
def correlation_rates(summaries: Array, target_summary: Array, correlations: Array) -> Array:
    """I of each column's correlation with a numeric target."""
    factors, shares = quadrature(target_summary)
    rates = np.empty(len(correlations))
    for column, correlation in enumerate(correlations):
        nodes, weights = quadrature(summaries[column])
        rates[column] = _rate(nodes, weights, factors, shares, correlation)
    return rates
