"""Rotations of factor loadings towards a simple structure.

Each gives a matrix M: the rotated loadings are `loadings @ M`, and the correlations of the rotated
factors are `inv(M.T @ M)`.
"""

from itertools import combinations
from typing import Literal

import numpy as np
import scipy.optimize

from dimpipe.numerics.arrays import Array

Rotation = Literal["none", "varimax", "promax", "oblimin"]

_SMALLEST_TURN, _MOST_SWEEPS = 1e-9, 1000
_PROMAX_POWER = 4


def rotation_matrix(loadings: Array, rotation: Rotation) -> Array:
    """A factor with no loadings is left as it is."""
    matrix, used = np.eye(loadings.shape[1]), loadings.any(axis=0)
    if rotation == "none" or used.sum() < 2:
        return matrix
    turn = _varimax(loadings[:, used])
    if rotation != "varimax":
        oblique = _promax if rotation == "promax" else _quartimin
        turn = turn @ oblique(loadings[:, used] @ turn)
    matrix[np.ix_(used, used)] = turn
    return matrix


def _varimax(loadings: Array) -> Array:
    """Kaiser (1958), on rows of unit length: each pair of factors in turn gets its best angle."""
    lengths = np.linalg.norm(loadings, axis=1)
    rows = loadings[lengths > 0] / lengths[lengths > 0, None]
    count, size = rows.shape
    # Each factor's loadings, and after them its column of the answer, which turns with them.
    factors = np.hstack([rows.T, np.eye(size)])
    for _ in range(_MOST_SWEEPS):
        largest = 0.0
        for first, second in combinations(range(size), 2):
            points = factors[first] + 1j * factors[second]
            squares = points[:count] ** 2
            spread = squares @ squares - squares.sum() ** 2 / count
            angle = np.angle(spread) / 4 if abs(spread) > _SMALLEST_TURN else 0.0
            points *= np.exp(-1j * angle)
            factors[first], factors[second] = points.real, points.imag
            largest = max(largest, abs(angle))
        if largest < _SMALLEST_TURN:
            break
    return factors[:, count:].T


def _promax(loadings: Array) -> Array:
    """Hendrickson and White (1964): the least-squares map to a power of the varimax loadings."""
    target = np.sign(loadings) * np.abs(loadings) ** _PROMAX_POWER
    # Scaling its columns changes nothing, and keeps a weak factor's from vanishing.
    matrix = np.linalg.lstsq(loadings, target / np.abs(target).max(axis=0))[0]
    return matrix * np.linalg.norm(np.linalg.pinv(matrix), axis=1)


def _quartimin(loadings: Array) -> Array:
    """Direct oblimin with gamma = 0 (Jennrich and Sampson, 1966), on the loadings as they are."""
    size = loadings.shape[1]

    def criterion(flat: Array) -> tuple[float, Array]:
        lengths = np.linalg.norm(flat.reshape(size, size), axis=1, keepdims=True)
        axes = flat.reshape(size, size) / lengths
        inverse = np.linalg.inv(axes)
        pattern = loadings @ inverse
        squares = pattern**2
        others = squares.sum(axis=1, keepdims=True) - squares
        slopes = -pattern.T @ (pattern * others) @ inverse.T
        slopes -= axes * np.sum(slopes * axes, axis=1, keepdims=True)
        return float(np.vdot(squares, others)) / 4, (slopes / lengths).ravel()

    options = {"ftol": 0, "gtol": _SMALLEST_TURN}
    start = np.eye(size).ravel()
    found = scipy.optimize.minimize(criterion, start, jac=True, method="L-BFGS-B", options=options)
    axes = found.x.reshape(size, size)
    return np.linalg.inv(axes / np.linalg.norm(axes, axis=1, keepdims=True))
