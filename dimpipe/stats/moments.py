"""The pass that finds a dataset's moments, unless they are known already."""

from dataclasses import replace
from functools import partial
from operator import methodcaller

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.ranges import SMALLEST_VALUE, check_not_too_large
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.residuals import as_sparse
from dimpipe.engine.access import Access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import cheapest_access
from dimpipe.errors import DataError
from dimpipe.storage.source import Axis

ColumnPieces = list[tuple[Array | slice, Moments]]

# Under this density, multiplying pairs of stored entries is quicker than BLAS on all cells.
_SPARSE_SCATTER_DENSITY = 0.06
# Between these densities `arrays.strips` is quicker than either, given enough columns and work.
_STRIP_DENSITIES, _STRIP_COLUMNS, _STRIP_FLOPS = (0.02, 0.5), 256, 2e10
# Its working space for each column.
_STRIP_BYTES = 2000


def scatters_sparsely(data: Dataset) -> bool:
    """Whether the scatter matrix is summed from stored entries, without filling in blocks."""
    return data.density is not None and data.density < _SPARSE_SCATTER_DENSITY


def scatters_by_strips(data: Dataset) -> bool:
    """Whether stored entries multiply strips of filled-in rows. That goes before the other ways."""
    (rows, width), (least, most) = data.shape, _STRIP_DENSITIES
    large = width >= _STRIP_COLUMNS and rows * width**2 >= _STRIP_FLOPS
    return large and least <= (data.density or 0) < most


def scatter_footprint(data: Dataset, precision: DType) -> Footprint:
    summary = 8 * data.shape[1] ** 2
    if scatters_by_strips(data):
        return Footprint(cell=0, line=8, summary=summary, thread=_STRIP_BYTES * data.shape[1])
    if scatters_sparsely(data):
        return Footprint(cell=24, summary=summary, sums_in_float32=False)
    return Footprint(cell=precision.itemsize, summary=summary, densifies=True)


def scatter_moments(data: Dataset, precision: DType = FLOAT64) -> Moments:
    """Means and the scatter matrix, with products in at least this precision."""
    known = data.moments
    if known is not None and known.has_matrix and known.precision >= precision:
        return check_range(data, known)
    data = as_sparse(data)
    # It is cheaper to shift and scale the moments once than every block.
    stored = replace(data, view=replace(data.view, shift=None, scale=None))
    summarize = methodcaller("moments", precision)
    if scatters_by_strips(data):
        summarize = methodcaller("sparse_moments", precision)
    elif scatters_sparsely(data):
        summarize = methodcaller("sparse_moments")
    footprint = scatter_footprint(data, precision)
    moments = reduce_blocks(stored, summarize, footprint, label="covariance")
    with np.errstate(over="ignore", invalid="ignore"):
        return check_range(data, moments.rescaled(data.view.shift, data.view.scale))


def plan_column_moments(data: Dataset) -> Access:
    return cheapest_access(data, _column_footprint(data))


def column_moments(data: Dataset) -> Moments:
    """Means and variances, read whichever way the layout allows."""
    if data.moments is not None:
        return check_range(data, data.moments)
    footprint, label = _column_footprint(data), "means and variances"
    if plan_column_moments(data).axis is Axis.ROWS:
        summarize = methodcaller("column_moments")
        return check_range(data, reduce_blocks(data, summarize, footprint, label=label))
    pieces = reduce_blocks(data, _column_piece, footprint, label=label, axis=Axis.COLUMNS)
    return join_columns(data, pieces)


def join_columns(data: Dataset, pieces: ColumnPieces) -> Moments:
    """Join the moments of blocks of whole columns."""
    origin, offset, squares, magnitude = np.empty((4, data.shape[1]))
    for columns, piece in pieces:
        origin[columns], offset[columns] = piece.origin, piece.offset
        squares[columns], magnitude[columns] = piece.squares, piece.magnitude
    joined = Moments(data.total_weight, origin, squares, offset=offset, magnitude=magnitude)
    return check_range(data, joined)


def check_range(data: Dataset, moments: Moments) -> Moments:
    """Return the moments, unless squares overflow in any column or underflow in all that vary.

    That is enough for a method, such as PCA, in which a tiny column counts for nothing.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        root_mean_square = np.sqrt(np.abs(moments.squares) / moments.count + moments.mean**2)
    check_not_too_large(root_mean_square, partial(_values_in_column, data))
    tiny = _too_small(data, moments.magnitude)
    if tiny.any() and not moments.varies[~tiny].any():
        _refuse_too_small(data, tiny)
    if data.view.scale is not None:
        # Scaling up brings back no digit that was lost in squaring the stored values.
        _refuse_too_small(data, tiny & (data.view.scale < SMALLEST_VALUE**0.5))
    return moments


def check_spreads(data: Dataset, moments: Moments) -> Moments:
    """`check_range` for a method that divides by each column's spread, so none may underflow."""
    _refuse_too_small(data, _too_small(data, moments.magnitude))
    return check_range(data, moments)


def check_magnitudes(data: Dataset, magnitudes: Array) -> None:
    """Refuse a column whose values, of about this size, are too large or too small to square."""
    _refuse_too_small(data, _too_small(data, magnitudes))
    check_not_too_large(magnitudes, partial(_values_in_column, data))


def _too_small(data: Dataset, magnitudes: Array | None) -> Array:
    """A mask of the columns that are too small to square, either as stored or once scaled."""
    if magnitudes is None:
        return np.zeros(data.shape[1], bool)
    divisor = 1 if data.view.scale is None else np.maximum(data.view.scale, 1)
    return (magnitudes > 0) & (magnitudes < SMALLEST_VALUE * divisor)


def _refuse_too_small(data: Dataset, tiny: Array) -> None:
    if tiny.any():
        raise DataError(
            f"{_values_in_column(data, int(np.argmax(tiny)))} are too small to square "
            "(under 1e-140). Rescale the column in the input, or leave it out."
        )


def _values_in_column(data: Dataset, position: int) -> str:
    column = position if data.columns is None else f'"{data.columns[position]}"'
    return f"{data.name}, column {column}: the values"


def _column_footprint(data: Dataset) -> Footprint:
    return Footprint(summary=4 * 8 * data.shape[1])


def _column_piece(block: Block) -> ColumnPieces:
    return [(block.columns, block.column_moments())]
