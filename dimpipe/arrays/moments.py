"""Count, mean and centred scatter of a set of rows, in a form that merges without cancellation.

Merging follows Chan, Golub and LeVeque (1979): the scatter of a union is the sum of the scatters
plus a rank-one term in the difference of the means.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg.blas import dger, sger

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType, Matrix, Workspace, subtract_row
from dimpipe.arrays.points import about

# The mean of every sixteenth row is near enough to the true one to shift a block by.
_ORIGIN_STRIDE = 16
# A float64 copy of this many cells stays in the processor's cache.
_SLAB_CELLS = 2**18
# Sums of float32 squares outside this range have overflowed, or lost digits to underflow.
_FLOAT32_SQUARES = (1e-24, 1e36)
# The float64 square of anything smaller than this is zero.
_UNDERFLOWING = 1e-162
# Copying out more than this share of the columns is slower than looking at them all.
_FEW_COLUMNS = 1 / 8


@dataclass(eq=False)
class Moments:
    """The moments of some rows. `+=` merges in those of more rows.

    The mean is kept as `origin + offset`, so that merging loses no digits to a huge mean.
    """

    count: int
    origin: Array
    offset: Array
    squares: Array
    """Each column's sum of squares about its mean."""
    scatter: Array | None = None
    """The centred `x.T @ x`; or, with a `probe`, that matrix times the probe."""
    probe: Array | None = None
    precision: DType = FLOAT64
    """The type in which products were formed. Sums are always float64."""
    magnitude: Array | None = None
    """The rough size of each column's stored values, even if their squares underflow."""

    @classmethod
    def of_columns(cls, values: Matrix, workspace: Workspace) -> Self:
        """Means and variances alone."""
        count = values.shape[0]
        if not isinstance(values, np.ndarray):
            from dimpipe.arrays.sparse import mean_and_squares

            return cls(count, *mean_and_squares(values))._with_magnitude(values)
        origin = _origin(values)
        sums, squares = np.zeros((2, values.shape[1]))
        height = max(_SLAB_CELLS // values.shape[1], 1)
        for top in range(0, count, height):
            part = values[top : top + height]
            slab = workspace.like("slab", part, FLOAT64)
            slab[...] = part
            subtract_row(slab, origin, slab)
            sums += np.ones(len(slab)) @ slab
            squares += np.einsum("ij,ij->j", slab, slab)
        return cls(count, origin, sums / count, squares - sums**2 / count)._with_magnitude(values)

    @classmethod
    def of(cls, values: Matrix, precision: DType, workspace: Workspace) -> Self:
        """Means and the whole scatter matrix."""
        if not isinstance(values, np.ndarray):
            values = values.toarray(out=workspace.array("filled", values.shape, values.dtype))
        origin = _origin(values).astype(precision)
        shifted = subtract_row(values, origin, workspace.like("shifted", values, precision))
        offset = (np.ones(len(values), precision) @ shifted).astype(FLOAT64) / len(values)
        product = shifted.T @ shifted
        if precision == FLOAT32 and not _in_float32_range(shifted, product.diagonal()):
            return cls.of(values, FLOAT64, workspace)
        scatter = product.astype(FLOAT64, copy=False)
        add_outer(scatter, -len(values) * offset, offset)
        squares = scatter.diagonal().copy()
        found = cls(len(values), origin.astype(FLOAT64), offset, squares, scatter, None, precision)
        return found._with_magnitude(values)

    @classmethod
    def of_sparse(cls, values: Matrix, workspace: Workspace) -> Self:
        """As `of` in float64, from the stored entries of CSR rows alone."""
        from dimpipe.arrays.sparse import inner_products

        columns = cls.of_columns(values, workspace)
        # Centre only the columns whose mean exceeds their spread. Only there would digits cancel,
        # and such columns are mostly non-zero, so centring them costs little sparsity.
        origin = np.where(columns.count * columns.mean**2 > columns.squares, columns.origin, 0)
        offset = (columns.origin - origin) + columns.offset
        scatter = inner_products(about(values, origin) if origin.any() else values)
        add_outer(scatter, -columns.count * offset, offset)
        return replace(columns, scatter=scatter)

    @classmethod
    def consuming(cls, values: Array) -> Self:
        """As `of`, for values known to be in range, which it overwrites.

        The scatter stays in their type until it is merged, which spares a large copy.
        """
        shares = np.full(len(values), 1 / len(values), values.dtype)
        origin = shares @ values
        values -= origin
        scatter = values.T @ values
        origin, offset, squares = np.array([origin, shares @ values, scatter.diagonal()], FLOAT64)
        return cls(len(values), origin, offset, squares, scatter, None, values.dtype)

    def _with_magnitude(self, values: Matrix) -> Self:
        """Fills in `magnitude`, looking at the values only where their moments vanish."""
        self.magnitude = np.abs(self.mean) + np.sqrt(np.abs(self.squares) / self.count)
        blank = np.flatnonzero(self.magnitude == 0)
        if len(blank) and values.dtype == FLOAT64:
            self.magnitude[blank] = _UNDERFLOWING * _any_in_columns(values, blank)
        return self

    def __iadd__(self, other: Self) -> Self:
        count = self.count + other.count
        gap = (other.origin - self.origin) + (other.offset - self.offset)
        weighted_gap = gap * (self.count * other.count / count)
        self.squares += other.squares + weighted_gap * gap
        if self.scatter is not None:
            self.scatter = self.scatter.astype(FLOAT64, copy=False)
            self.scatter += other.scatter
            add_outer(self.scatter, weighted_gap, gap if self.probe is None else gap @ self.probe)
        self.offset += gap * (other.count / count)
        self.count = count
        if self.magnitude is not None and other.magnitude is not None:
            self.magnitude = np.maximum(self.magnitude, other.magnitude)
        self.precision = min(self.precision, other.precision)
        return self

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    @property
    def variance(self) -> Array:
        """With a divisor of n - 1. A spread that is only the mean's rounding counts as none."""
        variance = self.squares / max(self.count - 1, 1)
        rounding = 64 * np.finfo(float).eps * np.abs(self.mean)
        return np.where(np.sqrt(np.abs(variance)) > rounding, np.maximum(variance, 0), 0.0)

    def covariance(self) -> Array:
        assert self.scatter is not None
        return self.scatter / (self.count - 1)

    def rescaled(self, shift: Array | None, scale: Array | None) -> Self:
        """The moments of `(x - shift) / scale`."""
        moved = self if shift is None else replace(self, origin=self.origin - shift)
        if scale is None:
            return moved
        scatter = self.scatter
        if scatter is not None:
            scatter = scatter / scale
            scatter /= scale[:, None]
        origin, offset = moved.origin / scale, self.offset / scale
        squares = self.squares / scale / scale
        return replace(self, origin=origin, offset=offset, squares=squares, scatter=scatter)

    def select(self, columns: Array) -> Self:
        """The moments of some of the columns."""
        return replace(
            self,
            origin=self.origin[columns],
            offset=self.offset[columns],
            squares=self.squares[columns],
            magnitude=None if self.magnitude is None else self.magnitude[columns],
            scatter=None if self.scatter is None else self.scatter[np.ix_(columns, columns)],
        )


def add_outer(matrix: Array, left: Array, right: Array) -> None:
    """`matrix += outer(left, right)` for a C-ordered matrix, with no temporary."""
    assert matrix.flags.c_contiguous and matrix.dtype in (FLOAT32, FLOAT64)
    (dger if matrix.dtype == FLOAT64 else sger)(1.0, right, left, a=matrix.T, overwrite_a=True)


def _origin(values: Array) -> Array:
    """A point near the mean. It is exact for a constant column, as it averages differences."""
    first = values[0].astype(FLOAT64)
    return first + (values[::_ORIGIN_STRIDE] - first).mean(axis=0)


def _any_in_columns(values: Matrix, columns: Array) -> Array:
    """Whether each of these columns, whose squares all round to zero, has a non-zero value."""
    if not isinstance(values, np.ndarray):
        tiny = (np.abs(values.data) < 10 * _UNDERFLOWING) & (values.data != 0)
        return np.isin(columns, values.indices[tiny])
    if len(columns) < _FEW_COLUMNS * values.shape[1]:
        return np.asarray(values[:, columns].any(axis=0))
    return np.asarray(values.any(axis=0))[columns]


def squares_suit_float32(squares: Array) -> bool:
    """Whether columns with these sums of squares can be multiplied in float32."""
    smallest, largest = _FLOAT32_SQUARES
    return bool(squares.sum() < largest and (squares[squares > 0] > smallest).all())


def _in_float32_range(shifted: Array, squares: Array) -> bool:
    # A zero is either a constant column or one that underflowed altogether.
    return squares_suit_float32(squares) and not shifted[:, squares == 0].any()
