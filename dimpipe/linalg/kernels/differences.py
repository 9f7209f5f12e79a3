"""Kernels of an inner product, for rows far from zero, without cancellation.

About an origin o, the kernel's argument is s + a + b + e: s belongs to o alone, a to the row, b to
the point and e to both. Centring in feature space removes whatever depends on only one of the two,
so f(s + a + b + e) - f(s + a) - f(s + b) + f(s) serves in place of f. These functions give that
second difference to full relative precision, however small it is beside f(s).
"""

import numpy as np

from dimpipe.arrays.core import Array


def power_difference(a: Array, b: Array, e: Array, degree: int) -> Array:
    """For f(x) = x ** degree and s = 1."""
    separable = np.outer(1 + a, 1 + b)
    rest = e - np.outer(a, b)
    of_rows, of_points = _growth(1, a, degree), _growth(1, b, degree)
    return _growth(separable, rest, degree) + np.outer(of_rows, of_points)


def _growth(base: Array | float, step: Array, degree: int) -> Array:
    """`(base + step) ** degree - base ** degree`."""
    total, term, moved = step.copy(), step.copy(), base + step
    for _ in range(degree - 1):
        term *= base
        total *= moved
        total += term
    return total


def tanh_difference(s: float, a: Array, b: Array, e: Array) -> Array:
    """For f = tanh, by its addition formula."""
    separable = s + a[:, None] + b
    joint = np.tanh(e) * (1 - np.tanh(separable + e) * np.tanh(separable))
    t, p, q = np.tanh(s), np.tanh(a)[:, None], np.tanh(b)
    above = p * q * ((p + q) * (1 + t**2) + 2 * t * (1 + p * q))
    below = (1 + p * q + t * (p + q)) * (1 + t * p) * (1 + t * q)
    return joint - above / (below * np.cosh(s) ** 2)
