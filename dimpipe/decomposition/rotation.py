"""Rotations of the loadings of factors or principal components towards a simple structure.

Each gives a matrix M: the rotated loadings are `loadings @ M`, and the correlations of the rotated
factors are `inv(M.T @ M)`.
"""

from typing import Literal

import numpy as np

from dimpipe.arrays.core import Array

Rotation = Literal["none", "varimax", "promax", "oblimin"]

_SMALLEST_TURN, _MOST_SWEEPS = 1e-9, 1000
# After this many sweeps each angle is overshot by this factor, which hastens a slow convergence.
_PLAIN_SWEEPS, _OVERSHOOT = 10, 1.6
_PROMAX_POWER = 4
# With fewer fourth moments than this for each row, sweeps are quicker on those than on the rows.
_MOMENTS_PER_ROW, _SLAB_CELLS = 4, 2**18


def rotation_matrix(loadings: Array, rotation: Rotation, *, normalized: bool = False) -> Array:
    """The matrix M for these loadings. A factor with no loadings is left as it is.

    Varimax always works on rows of unit length. If `normalized`, so does an oblique turn after it.
    """
    matrix, used = np.eye(loadings.shape[1]), loadings.any(axis=0)
    if rotation == "none" or used.sum() < 2:
        return matrix
    turn = _varimax(loadings[:, used])
    if rotation != "varimax":
        oblique = _promax if rotation == "promax" else _quartimin
        turned = loadings[:, used] @ turn
        turn = turn @ oblique(_unit_rows(turned) if normalized else turned)
    matrix[np.ix_(used, used)] = turn
    return matrix


def _unit_rows(loadings: Array) -> Array:
    """Kaiser's normalisation. Rows of zeros are left out."""
    lengths = np.linalg.norm(loadings, axis=1)
    return loadings[lengths > 0] / lengths[lengths > 0, None]


def _varimax(loadings: Array) -> Array:
    """Kaiser (1958), on rows of unit length: each pair of factors in turn gets its best angle."""
    rows = _unit_rows(loadings)
    count, size = rows.shape
    moments = _fourth_moments(rows) if size**4 < _MOMENTS_PER_ROW * count else None
    if moments is not None:
        rows, count = rows[:0], 0
    # Each row holds a factor's loadings and then its column of M, so that both turn together.
    factors = np.hstack([rows.T, np.eye(size)])
    rounds = _disjoint_pairs(size)
    for sweep in range(_MOST_SWEEPS):
        largest = 0.0
        overshoot = 1 if sweep < _PLAIN_SWEEPS else _OVERSHOOT
        for first, second in rounds:
            # As complex numbers, a pair's loadings are rotated by one multiplication.
            points = factors[first] + 1j * factors[second]
            if moments is None:
                squares = np.square(points[:, :count])
                spreads = np.einsum("ij,ij->i", squares, squares) - squares.sum(axis=1) ** 2 / count
            else:
                squares = _pair_products(points)
                spreads = np.einsum("ij,ij->i", squares @ moments, squares)
            angles = np.where(np.abs(spreads) > _SMALLEST_TURN, np.angle(spreads) / 4, 0)
            points *= np.exp(-1j * overshoot * angles)[:, None]
            factors[first], factors[second] = points.real, points.imag
            largest = max(largest, np.abs(angles).max())
        if largest < _SMALLEST_TURN:
            break
    return factors[:, count:].T


def _fourth_moments(rows: Array) -> Array:
    """The scatter of the products of two loadings, which is all that the angles depend on."""
    mean, height = (rows.T @ rows).ravel() / len(rows), _SLAB_CELLS // rows.shape[1] ** 2
    slabs = (_pair_products(rows[top : top + height]) - mean for top in range(0, len(rows), height))
    return np.asarray(sum(slab.T @ slab for slab in slabs))


def _pair_products(rows: Array) -> Array:
    return (rows[:, :, None] * rows[:, None, :]).reshape(len(rows), -1)


def _disjoint_pairs(size: int) -> list[tuple[Array, Array]]:
    """Every pair of factors once, in rounds within which no factor is in two pairs."""
    first, second = np.triu_indices(size, 1)
    turn = (first + second) % size
    return [(first[turn == number], second[turn == number]) for number in np.unique(turn)]


def _promax(loadings: Array) -> Array:
    """Hendrickson and White (1964): the least-squares map to a power of the varimax loadings."""
    target = np.sign(loadings) * np.abs(loadings) ** _PROMAX_POWER
    # Scaling its columns changes nothing, and keeps a weak factor's from vanishing.
    matrix = np.linalg.lstsq(loadings, target / np.abs(target).max(axis=0))[0]
    return matrix * np.linalg.norm(np.linalg.pinv(matrix), axis=1)


def _quartimin(loadings: Array) -> Array:
    """Direct oblimin with gamma = 0 (Jennrich and Sampson, 1966), on the loadings as they are."""
    import scipy.optimize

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
