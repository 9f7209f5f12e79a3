"""The pass that finds a dataset's moments, unless they are known already."""

from dataclasses import replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import cheapest_access
from dimpipe.errors import DataError
from dimpipe.storage.source import Axis

ColumnPieces = list[tuple[Array | slice, Moments]]

# Under this, multiplying pairs of stored entries is quicker than BLAS on all cells.
_SPARSE_SCATTER_DENSITY = 0.06
# Under this, the squares of a column's deviations may lose digits to underflow.
_SMALLEST_VALUE = 1e-140


def scatters_sparsely(data: Dataset) -> bool:
    return data.density is not None and data.density < _SPARSE_SCATTER_DENSITY


def scatter_footprint(data: Dataset, precision: DType) -> Footprint:
    summary = 8 * data.shape[1] ** 2
    if scatters_sparsely(data):
        return Footprint(cell=24, summary=summary, sums_in_float32=False)
    return Footprint(cell=precision.itemsize, summary=summary, densifies=True)


def scatter_moments(data: Dataset, precision: DType = FLOAT64) -> Moments:
    """Means and the scatter matrix, with products in at least this precision."""
    known = data.moments
    if known is not None and known.scatter is not None and known.precision >= precision:
        return in_range(data, known)
    # Moments take a shift and scale as a whole more cheaply than blocks do one by one.
    stored = replace(data, view=replace(data.view, shift=None, scale=None))
    densely = partial(Block.moments, precision=precision)
    summarize = Block.sparse_moments if scatters_sparsely(data) else densely
    footprint = scatter_footprint(data, precision)
    moments = reduce_blocks(stored, summarize, footprint, label="covariance")
    with np.errstate(over="ignore", invalid="ignore"):
        return in_range(data, moments.rescaled(data.view.shift, data.view.scale))


def plan_column_moments(data: Dataset) -> Access:
    return cheapest_access(data, _column_footprint(data))


def column_moments(data: Dataset) -> Moments:
    """Means and variances, read whichever way the layout allows."""
    if data.moments is not None:
        return in_range(data, data.moments)
    footprint, label = _column_footprint(data), "means and variances"
    if plan_column_moments(data).axis is Axis.ROWS:
        return in_range(data, reduce_blocks(data, Block.column_moments, footprint, label=label))
    pieces = reduce_blocks(data, _column_piece, footprint, label=label, axis=Axis.COLUMNS)
    return side_by_side(data, pieces)


def side_by_side(data: Dataset, pieces: ColumnPieces) -> Moments:
    """Join the moments of blocks of whole columns."""
    origin, offset, squares, magnitude = np.empty((4, data.shape[1]))
    for columns, piece in pieces:
        origin[columns], offset[columns] = piece.origin, piece.offset
        squares[columns], magnitude[columns] = piece.squares, piece.magnitude
    return in_range(data, Moments(data.shape[0], origin, offset, squares, magnitude=magnitude))


def in_range(data: Dataset, moments: Moments) -> Moments:
    """Refuse values whose squares overflow in any column, or underflow in all.

    That is enough for a method in which a column counts for as much as it is large.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        overflowed = ~np.isfinite(moments.squares + moments.count * moments.mean**2)
    if overflowed.any():
        raise DataError(
            f"{_first_column(data, overflowed)}: the values are too large to square (over 1e150). "
            "Rescale the column, or replace the code that it uses for a missing value."
        )
    tiny = _too_small(data, moments)
    if tiny.any() and not moments.variance[~tiny].any():
        raise _too_small_error(data, tiny)
    # Scaling up brings back no digit that was lost in squaring the stored values.
    if (
        data.view.scale is not None
        and (magnified := tiny & (data.view.scale < _SMALLEST_VALUE**0.5)).any()
    ):
        raise _too_small_error(data, magnified)
    return moments


def finite(data: Dataset, moments: Moments) -> Moments:
    """As `in_range`, for a method that divides by each column's spread: none may underflow."""
    if (tiny := _too_small(data, moments)).any():
        raise _too_small_error(data, tiny)
    return in_range(data, moments)


def _too_small(data: Dataset, moments: Moments) -> Array:
    """The columns that are, either as they are stored or as they are scaled."""
    if moments.magnitude is None:
        return np.zeros(len(moments.squares), bool)
    shrinking = 1 if data.view.scale is None else np.maximum(data.view.scale, 1)
    return (moments.magnitude > 0) & (moments.magnitude < _SMALLEST_VALUE * shrinking)


def _too_small_error(data: Dataset, tiny: Array) -> DataError:
    return DataError(
        f"{_first_column(data, tiny)}: the values are too small to square (under 1e-140). "
        "Rescale the column in the input, or leave it out."
    )


def _first_column(data: Dataset, marked: Array) -> str:
    position = int(np.argmax(marked))
    column = position if data.columns is None else f'"{data.columns[position]}"'
    return f"{data.name}, column {column}"


def _column_footprint(data: Dataset) -> Footprint:
    return Footprint(summary=4 * 8 * data.shape[1])


def _column_piece(block: Block) -> ColumnPieces:
    return [(block.columns, block.column_moments())]
