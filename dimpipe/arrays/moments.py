"""Count, mean and centred scatter of a set of rows, in a form that merges without cancellation.

Merging follows Chan, Golub and LeVeque (1979): the scatter of a union is the sum of the scatters
plus a rank-one term in the difference of the means.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.linalg.blas import dger, sger

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType, Matrix, Workspace, subtract_row
from dimpipe.arrays.points import about
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.arrays.weights import divisor, root_weighted, total_weight, weights_at

# The mean of every sixteenth row is near enough to the true one to shift a block by.
_ORIGIN_STRIDE = 16
# A float64 copy of this many cells stays in the processor's cache.
_SLAB_CELLS = 2**18
# The float64 square of anything under this is zero.
_UNDERFLOWING = 1e-162
# Copying out more than this share of the columns is slower than looking at them all.
_FEW_COLUMNS = 1 / 8
# A standard deviation under this share of the mean is only the mean's own rounding error.
_ROUNDING = 64 * np.finfo(float).eps


@dataclass(eq=False)
class Moments:
    """The moments of one set of rows or, along leading axes, of several groups of rows.

    The mean is kept as `origin + offset`, so that a merge loses no digits to a huge mean.
    `Moments(count, mean, scatter)` has an offset of zero.
    """

    count: Any
    """The number of rows, or their total weight; or a float array with that of each group."""
    origin: Array
    scatter: Array
    """The centred `x.T @ x`, or only its diagonal. If there are fewer of these than groups, each
    is the sum over consecutive groups, such as the classes of one fold.
    """
    _: KW_ONLY
    offset: Any = None
    precision: DType = FLOAT64
    """The type in which products were formed. Sums are always float64."""
    magnitude: Array | None = None
    """The rough size of each column's stored values, even if their squares underflow."""

    def __post_init__(self) -> None:
        if self.offset is None:
            self.offset = np.zeros(self.origin.shape)

    @classmethod
    def of_columns(cls, values: Matrix, workspace: Workspace, weights: Array | None = None) -> Self:
        """The means, and only the diagonal of the scatter matrix."""
        rows, width = values.shape
        count = total_weight(weights, rows)
        if not isinstance(values, np.ndarray):
            from dimpipe.arrays.sparse import mean_and_squares

            origin, offset, squares = mean_and_squares(values, weights)
            return cls(count, origin, squares, offset=offset)._with_magnitude(values)
        origin = _origin(values, weights)
        sums, squares = np.zeros((2, width))
        height = max(_SLAB_CELLS // width, 1)
        for top in range(0, rows, height):
            part, own = values[top : top + height], weights_at(weights, slice(top, top + height))
            slab = workspace.like("slab", part, FLOAT64)
            slab[...] = part
            subtract_row(slab, origin, slab)
            sums += _column_sums(slab, own)
            slab = root_weighted(slab, own)
            squares += np.einsum("ij,ij->j", slab, slab)
        moments = cls(count, origin, squares - sums**2 / count, offset=sums / count)
        return moments._with_magnitude(values)

    @classmethod
    def of(
        cls, values: Matrix, precision: DType, workspace: Workspace, weights: Array | None = None
    ) -> Self:
        """The means and the whole scatter matrix; in float64 if float32 cannot hold the squares."""
        if not isinstance(values, np.ndarray):
            values = values.toarray(out=workspace.array("filled", values.shape, values.dtype))
        count = total_weight(weights, len(values))
        origin = _origin(values, weights).astype(precision)
        shifted = subtract_row(values, origin, workspace.like("shifted", values, precision))
        offset = _column_sums(shifted, weights).astype(FLOAT64) / count
        shifted = root_weighted(shifted, weights)
        product = shifted.T @ shifted
        if precision == FLOAT32 and not _in_float32_range(shifted, product.diagonal()):
            return cls.of(values, FLOAT64, workspace, weights)
        scatter = product.astype(FLOAT64, copy=False)
        add_outer(scatter, -count * offset, offset)
        moments = cls(count, origin.astype(FLOAT64), scatter, offset=offset, precision=precision)
        return moments._with_magnitude(values)

    @classmethod
    def of_sparse(
        cls,
        values: Matrix,
        workspace: Workspace,
        weights: Array | None = None,
        strips: DType | None = None,
    ) -> Self:
        """The means and scatter matrix of CSR rows.

        Products are of pairs of entries, in float64; or else by `strips`, in that precision.
        """
        from dimpipe.arrays.sparse import inner_products
        from dimpipe.arrays.strips import scatter_about

        columns = cls.of_columns(values, workspace, weights)
        # Shift only the columns whose mean exceeds their spread, since only those would lose
        # digits. They have few zeros, so the shift fills in little.
        origin = np.where(columns.count * columns.mean**2 > columns.squares, columns.origin, 0)
        offset = (columns.origin - origin) + columns.offset
        precision = (
            FLOAT32 if strips == FLOAT32 and squares_suit_float32(columns.squares) else FLOAT64
        )
        if strips is None:
            shifted = about(values, origin) if origin.any() else values
            scatter = inner_products(root_weighted(shifted, weights))
        else:
            scatter = scatter_about(values, origin, weights, precision)
        add_outer(scatter, -columns.count * offset, offset)
        np.fill_diagonal(scatter, columns.squares)
        return replace(columns, scatter=scatter, precision=precision)

    @classmethod
    def of_overwritten(cls, values: Array) -> Self:
        """The means and scatter matrix of dense values, which are centred in place and unchecked.

        The scatter keeps their type until it is merged: for wide blocks, a copy costs real time.
        """
        weights = np.full(len(values), 1 / len(values), values.dtype)
        origin = weights @ values
        values -= origin
        origin, offset = origin.astype(FLOAT64), (weights @ values).astype(FLOAT64)
        return cls(len(values), origin, values.T @ values, offset=offset, precision=values.dtype)

    def _with_magnitude(self, values: Matrix) -> Self:
        """Fill in `magnitude`. Only columns whose moments are all zero are looked at again."""
        self.magnitude = np.abs(self.mean) + np.sqrt(np.abs(self.squares) / self.count)
        blank = np.flatnonzero(self.magnitude == 0)
        if len(blank) and values.dtype == FLOAT64:
            self.magnitude[blank] = np.where(_has_tiny_values(values, blank), _UNDERFLOWING, 0)
        return self

    def __iadd__(self, other: Self) -> Self:
        self.merge(other)
        return self

    def merge(self, other: Self) -> Array:
        """Take in the moments of other rows, group by group.

        Returns the weighted difference of the means, whose outer product was added to the scatter.
        """
        count = np.asarray(self.count)[..., None]
        added = np.asarray(other.count)[..., None]
        if not count.all():  # an empty group has no origin yet
            self.origin = np.where(count == 0, other.origin, self.origin)
        share = added / divisor(count + added)
        gap = other.origin - self.origin
        gap += other.offset - self.offset
        self.offset += gap * share
        gap *= np.sqrt(count * share)
        self.scatter = self.scatter.astype(FLOAT64, copy=False)
        self.scatter += other.scatter
        self._add_to_scatter(gap)
        self.count = self.count + other.count
        if self.magnitude is not None and other.magnitude is not None:
            self.magnitude = np.maximum(self.magnitude, other.magnitude)
        self.precision = min(self.precision, other.precision)
        return gap

    def pooled(self, members: Array) -> "Moments":
        """The moments of unions of the groups. `members` is a mask of unions x groups."""
        unions = self.pooled_by_class(members)
        return Moments(unions.count[:, 0], unions.origin[:, 0], unions.scatter[:, 0])

    def pooled_by_class(self, members: Array) -> "Moments":
        """The moments of each class in unions of parts of the rows, as unions x classes.

        `members` is a mask of unions x parts, and the groups are the classes of each part in turn.
        """
        unions, parts = members.shape
        weights = members[:, None] * self.count.reshape(parts, -1).T
        counts, classes = weights.sum(axis=2), weights.shape[1]
        means = self.mean.reshape(parts, classes, -1).swapaxes(0, 1)
        # Measuring from one of the means keeps a constant column exactly constant.
        origins = means[np.arange(classes), weights.argmax(axis=2)]
        gaps = means - origins[:, :, None]
        offsets = (weights / divisor(counts)[..., None])[:, :, None] @ gaps
        gaps -= offsets
        gaps *= np.sqrt(weights)[..., None]
        sums = min(parts, len(self.scatter))
        scatter = members[:, :: parts // sums].astype(float) @ self.scatter.reshape(sums, -1)
        scatter = scatter.reshape(unions, -1, *self.scatter.shape[1:])
        pooled = Moments(counts, origins + offsets[:, :, 0], scatter)
        pooled._add_to_scatter(gaps)
        return pooled

    def _add_to_scatter(self, rows: Array) -> None:
        """Add `rows.T @ rows` to each scatter, from the rows of the groups that it covers."""
        leading = self.scatter.shape[: self.origin.ndim - 1]
        rows = rows.reshape(*leading, -1, rows.shape[-1])
        if not self.has_matrix:
            self.scatter += np.einsum("...ij,...ij->...j", rows, rows)
        elif not leading:  # one matrix may be too large for a temporary
            add_outer(self.scatter, rows[0], rows[0])
        elif rows.shape[-2] == 1:  # `@` would not use BLAS for single rows
            self.scatter += rows.mT * rows
        else:
            self.scatter += rows.mT @ rows

    @property
    def has_matrix(self) -> bool:
        """Whether `scatter` is the whole matrix, and not only its diagonal."""
        return self.scatter.ndim > self.origin.ndim

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    @property
    def squares(self) -> Array:
        """Each column's sum of squares about its mean, as a view of `scatter`."""
        return np.einsum("...ii->...i", self.scatter) if self.has_matrix else self.scatter

    @property
    def varies(self) -> Array:
        """Whether each column's spread is more than the rounding error of its mean."""
        return self.squares > np.asarray(self.count)[..., None] * (_ROUNDING * self.mean) ** 2

    @property
    def variance(self) -> Array:
        """Each column's variance, with a divisor of n - 1; exactly zero unless it `varies`."""
        freedom = np.maximum(self.count - 1, 1)[..., None]
        return np.where(self.varies, self.squares / freedom, 0.0)

    def diagonal(self) -> Self:
        """These moments without the rest of the scatter matrix, so that its memory is freed."""
        return replace(self, scatter=self.squares.copy()) if self.has_matrix else self

    def rescaled(self, shift: Array | None, scale: Array | None, *, copy: bool = True) -> Self:
        """The moments of `(x - shift) / scale`. Without `copy`, this scatter is overwritten."""
        moved = self if shift is None else replace(self, origin=self.origin - shift)
        if scale is None:
            return moved
        scatter = np.divide(self.scatter, scale, out=None if copy else self.scatter)
        scatter /= scale[:, None] if self.has_matrix else scale
        origin, offset = moved.origin / scale, self.offset / scale
        return replace(self, origin=origin, offset=offset, scatter=scatter)

    def scatter_row(self, column: int) -> Array:
        """One row of each scatter matrix."""
        return self.scatter[..., column, :]

    def select(self, columns: Array) -> Self:
        """The moments of some of the columns."""
        cells = (columns[:, None], columns) if self.has_matrix else (columns,)
        return type(self)(
            self.count,
            self.origin[..., columns],
            self.scatter[..., *cells],
            offset=self.offset[..., columns],
            precision=self.precision,
            magnitude=None if self.magnitude is None else self.magnitude[columns],
        )


def add_outer(matrix: Array, left: Array, right: Array) -> None:
    """`matrix += outer(left, right)` for a C-ordered matrix, with no temporary."""
    assert matrix.flags.c_contiguous and matrix.dtype in (FLOAT32, FLOAT64)
    rank_one_update = dger if matrix.dtype == FLOAT64 else sger
    rank_one_update(1.0, right, left, a=matrix.T, overwrite_a=True)


def _origin(values: Array, weights: Array | None) -> Array:
    """A point near the mean. Averaging differences from one row is exact for a constant column."""
    # The sample must hold the heaviest row, which may outweigh all the others.
    start = 0 if weights is None else int(weights.argmax())
    sample = slice(start % _ORIGIN_STRIDE, None, _ORIGIN_STRIDE)
    first, own = values[start].astype(FLOAT64), weights_at(weights, sample)
    gaps = values[sample] - first
    return first + _column_sums(gaps, own) / total_weight(own, len(gaps))


def _column_sums(values: Array, weights: Array | None) -> Array:
    factors = np.ones(len(values), values.dtype) if weights is None else weights
    return factors.astype(values.dtype, copy=False) @ values


def _has_tiny_values(values: Matrix, columns: Array) -> Array:
    """Whether each of these columns, whose squares are all zero, holds a value that is not."""
    if not isinstance(values, np.ndarray):
        tiny = (np.abs(values.data) < 10 * _UNDERFLOWING) & (values.data != 0)
        return np.isin(columns, values.indices[tiny])
    if len(columns) < _FEW_COLUMNS * values.shape[1]:
        return np.asarray(values[:, columns].any(axis=0))
    return np.asarray(values.any(axis=0))[columns]


def _in_float32_range(shifted: Array, squares: Array) -> bool:
    # A sum of zero is either a constant column or one that underflowed altogether.
    return squares_suit_float32(squares) and not shifted[:, squares == 0].any()
