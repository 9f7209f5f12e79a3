"""How unlikely a column's sums are, given the shape of its values. Importing this loads Numba.

The mean of n draws reaches m with a probability near exp(-n I(m)), where I is Cramer's rate
function. So the deviance, 2 n I(m), is near chi-square even where n m^2 is far from it. For a
binary column it is the G statistic.

I is found for four values that stand in for the column: Lobatto's quadrature, which has the same
ends and first five moments. Of all such distributions it has the largest moment generating
function (Markov and Krein), so it can only understate I.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

_compiled = compiled(error_model="numpy")
# Below this share, a spread of the values between the ends is rounding.
_NEGLIGIBLE = 1e-9
_TOLERANCE = 1e-12
_MOST_STEPS = 100


@_compiled
def quadrature(outline: Array) -> tuple[Array, Array]:
    """Four values in order, and their shares, from a standardized column's `Shapes.outline`."""
    low, high, third, fourth, fifth = outline[0], outline[1], outline[2], outline[3], outline[4]
    values, shares = np.array([low, 0.0, 0.0, high]), np.zeros(4)
    # The inner two are Gauss's for the distribution weighted by (x - low) (high - x).
    middle, product = low + high, low * high
    mass = -product - 1
    if mass > -_NEGLIGIBLE * product:
        mean = (middle - third) / mass
        square = (middle * third - fourth - product) / mass
        cube = (middle * fourth - fifth - product * third) / mass
        variance, skew = square - mean**2, cube - 3 * mean * square + 2 * mean**3
        values[1:3], shares[1:3] = mean, 0.5
        if variance > _NEGLIGIBLE * (1 + square):
            centre = skew / (2 * variance)
            reach = np.sqrt(centre**2 + variance)
            values[1], values[2] = mean + centre - reach, mean + centre + reach
            shares[1], shares[2] = (1 + centre / reach) / 2, (1 - centre / reach) / 2
        for at in (1, 2):
            if low < values[at] < high:
                shares[at] *= mass / ((values[at] - low) * (high - values[at]))
            else:
                values[at] = shares[at] = 0
    inner, moment = shares[1] + shares[2], shares[1] * values[1] + shares[2] * values[2]
    shares[3] = max((-low * (1 - inner) - moment) / (high - low), _TOLERANCE)
    shares[0] = max(1 - inner - shares[3], _TOLERANCE)
    return values, shares


@_compiled
def _cumulants(values: Array, shares: Array, tilt: float) -> tuple[float, float, float]:
    """The cumulant generating function, and its first two derivatives."""
    end = values[3] if tilt > 0 else values[0]
    total = first = second = 0.0
    for at in range(4):
        if shares[at] > 0:
            gap = values[at] - end
            weight = shares[at] * np.exp(tilt * gap) if gap else shares[at]
            total += weight
            first += weight * gap
            second += weight * gap * gap
    first /= total
    return tilt * end + np.log(total), end + first, second / total - first**2


@_compiled
def rate(values: Array, shares: Array, factors: Array, weights: Array, mean: float) -> float:
    """I(mean), for draws that are multiplied by fixed factors, each in its share of the rows."""
    sign, reach = np.sign(mean), 0.0
    if sign == 0:
        return 0.0
    for factor in factors:
        reach = max(reach, sign * factor * values[0], sign * factor * values[3])
    # Newton's method from the tilt of Bennett's inequality. Every tilt gives a lower bound.
    tilt, low, high, best = np.log1p(abs(mean) * reach) / reach, 0.0, np.inf, 0.0
    for _ in range(_MOST_STEPS):
        height, slope, curve = tilt * abs(mean), abs(mean), 0.0
        for at in range(len(factors)):
            factor = sign * factors[at]
            level, first, second = _cumulants(values, shares, tilt * factor)
            height -= weights[at] * level
            slope -= weights[at] * factor * first
            curve += weights[at] * factor**2 * second
        best = max(best, height)
        if slope**2 <= _TOLERANCE * curve * best or abs(slope) <= _TOLERANCE * abs(mean):
            break
        low, high = (tilt, high) if slope > 0 else (low, tilt)
        step, limit = tilt + slope / curve, min(high, 4 * tilt)
        tilt = step if low < step < limit else (low + limit) / 2
    return best


@_compiled
def of_classes(outlines: Array, grains: Array, sums: Array, counts: Array) -> Array:
    """Each column's deviance. The columns lie along the first axes."""
    deviances, one = np.zeros(len(grains)), np.ones(1)
    for column in range(len(grains)):
        values, shares = quadrature(outlines[column])
        own = sums[column].copy()
        # Yates's correction: half a step goes from the highest class to the lowest.
        top, bottom = np.argmax(own / np.sqrt(counts)), np.argmin(own / np.sqrt(counts))
        own[top] = max(own[top] - grains[column] / 2, 0)
        own[bottom] = min(own[bottom] + grains[column] / 2, 0)
        for label in range(len(counts)):
            mean = own[label] / counts[label]
            if mean <= values[0] * (1 - _TOLERANCE):  # as in most classes of a sparse column
                deviances[column] -= 2 * counts[label] * np.log(shares[0])
            else:
                deviances[column] += 2 * counts[label] * rate(values, shares, one, one, mean)
    return deviances


@_compiled
def of_correlations(outlines: Array, target: Array, correlations: Array, rows: int) -> Array:
    """The same for a numeric target with this outline."""
    factors, weights = quadrature(target)
    deviances = np.empty(len(correlations))
    for column in range(len(correlations)):
        values, shares = quadrature(outlines[column])
        deviances[column] = 2 * rows * rate(values, shares, factors, weights, correlations[column])
    return deviances
