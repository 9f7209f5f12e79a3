"""The rows that an embedded learner is given, and products with them."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.selection.variables import Variables

# A column is constant if its sum of squares about the mean is below this share of that about zero,
# or is so small that it may have underflowed.
_CONSTANT = 1e-13
_UNDERFLOWING = 1e-280
_SLAB_CELLS, _SLAB_ROWS = 2**16, 64
_LEAST_FLOAT32_CELLS = 2**19

WHOLE_AND_FOLDS, FOLDS = slice(None), slice(1, None)
"""Of a design's `fits`."""


@dataclass(frozen=True, eq=False)
class Design:
    """The design matrix of a model with an intercept, and its target. Both are about centred.

    For least squares the rows may be artificial: a few, with the same sums of products in each fold
    as the real ones. The intercept's column then holds other values than 1. So it does for weighted
    rows, each of which is multiplied by the root of its weight.
    """

    x: Matrix
    """In Fortran order, or CSC; or the caller's own array, for a learner that `reads_in_place`."""
    ones: Array
    """The intercept's column."""
    y: Array
    """Rows x outputs."""
    train: Array
    """Folds x rows, true where the fold trains on the row."""
    test: Array
    variables: Variables

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """For each of the `fits`: the columns' means, and their sums of squares about those."""
        ones, used = self.ones * self.fits, self.fits.astype(float)
        counts = (used @ self.ones**2)[:, None]
        if isinstance(self.x, np.ndarray):
            sums, about_zero = _sums_and_squares(self.x, ones, used)
        else:
            sums, about_zero = ones @ self.x, used @ self.x.power(2)
        means = sums / counts
        squares = about_zero - sums * means
        return means, np.where(squares > _CONSTANT * about_zero + _UNDERFLOWING, squares, 0)

    @cached_property
    def fits(self) -> Array:
        """The masks of all the rows, and of each fold's training rows."""
        return np.vstack([np.ones(len(self.y), bool), self.train])

    def scales(self, fits: slice) -> Array:
        """For some of the `fits`: 1 over each column's standard deviation, or 0 for a constant."""
        stds = np.sqrt(self.moments[1][fits] / (self.fits[fits] @ self.ones**2)[:, None])
        return np.divide(1, stds, out=stds, where=stds > 0)


def _sums_and_squares(x: Array, ones: Array, used: Array) -> tuple[Array, Array]:
    """`ones @ x` and `used @ x**2`, in slabs that stay in the cache, whatever the memory order."""
    if x.flags.c_contiguous and not x.flags.f_contiguous:  # only the lasso's, which loads Numba
        from dimpipe.selection.embedded.lasso_loops import sums_and_squares

        return sums_and_squares(x, ones, used)
    sums, squares = np.zeros((2, len(ones), x.shape[1]))
    by_columns = x.strides[0] < x.strides[1]
    height = len(x) if by_columns else min(_SLAB_ROWS, len(x))
    width = max(_SLAB_CELLS // height, 1)
    for top, left in product(range(0, len(x), height), range(0, x.shape[1], width)):
        rows, columns = slice(top, top + height), slice(left, left + width)
        sums[:, columns] += ones[:, rows] @ x[rows, columns]
        squares[:, columns] += used[:, rows] @ np.square(x[rows, columns])
    return sums, squares


@dataclass(frozen=True, eq=False)
class Products:
    """Multiplies by some of a design's columns, to about six digits if they are many.

    Such products are bound by reading, so many dense values are copied as float32.
    """

    x: Matrix
    units: Array
    """What each column of `x` has been divided by, to keep it in float32's range."""

    @classmethod
    def of(cls, design: Design, columns: Array) -> Self:
        x, units = design.x, np.ones(len(columns))
        if not isinstance(x, np.ndarray) or len(x) * len(columns) < _LEAST_FLOAT32_CELLS:
            return cls(x if len(columns) == x.shape[1] else x[:, columns], units)
        scales = design.scales(WHOLE_AND_FOLDS)[0, columns]
        copy = np.empty_like(x, np.float32, shape=(len(x), len(columns)))
        if len(columns) == x.shape[1]:
            np.multiply(x, scales, out=copy, casting="same_kind")
        else:
            for place, column in enumerate(columns):
                np.multiply(x[:, column], scales[place], out=copy[:, place], casting="same_kind")
        return cls(copy, np.divide(1, scales, out=units, where=scales > 0))

    def forward(self, weights: Array) -> Array:
        """`weights @ x.T`, for any leading axes."""
        return _product(weights * self.units, self.x.T)

    def backward(self, errors: Array) -> Array:
        """`errors @ x`, for any leading axes."""
        return _product(errors, self.x) * self.units


def _product(stack: Array, matrix: Matrix) -> Array:
    """`stack @ matrix` as one product, which reads the matrix once."""
    size = np.abs(stack).max(initial=0) or 1.0
    flat = (stack / size).reshape(math.prod(stack.shape[:-1]), stack.shape[-1])
    found = np.multiply(flat.astype(matrix.dtype, copy=False) @ matrix, size, dtype=float)
    return found.reshape(*stack.shape[:-1], matrix.shape[1])
