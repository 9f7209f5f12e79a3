"""The pass that finds a dataset's moments, unless they are known already."""

from dataclasses import replace
from functools import partial

import numpy as np

from dimpipe.core.block import Block
from dimpipe.core.budget import Footprint
from dimpipe.core.dataset import Dataset
from dimpipe.core.layout import Access, access
from dimpipe.core.passes import reduce_blocks
from dimpipe.core.rows import cheapest_access
from dimpipe.errors import DataError
from dimpipe.numerics.arrays import FLOAT64, Array, DType
from dimpipe.numerics.moments import Moments
from dimpipe.store.source import Axis

ColumnPieces = list[tuple[Array | slice, Moments]]

# Under this, multiplying pairs of stored entries is quicker than BLAS on all cells.
_SPARSE_SCATTER_DENSITY = 0.06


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
        return known
    # Moments take a shift and scale as a whole more cheaply than blocks do one by one.
    stored = replace(data, view=replace(data.view, shift=None, scale=None))
    densely = partial(Block.moments, precision=precision)
    summarize = Block.sparse_moments if scatters_sparsely(data) else densely
    footprint = scatter_footprint(data, precision)
    moments = reduce_blocks(stored, summarize, footprint, label="covariance")
    return finite(data, moments).rescaled(data.view.shift, data.view.scale)


def plan_column_moments(data: Dataset) -> Access:
    if data.scatter_wanted is not None:
        return access(data, scatter_footprint(data, data.scatter_wanted))
    return cheapest_access(data, _column_footprint(data))


def column_moments(data: Dataset) -> Moments:
    """Means and variances, read whichever way the layout allows."""
    if data.moments is not None:
        return data.moments
    if data.scatter_wanted is not None:
        return scatter_moments(data, data.scatter_wanted)
    footprint, label = _column_footprint(data), "means and variances"
    if plan_column_moments(data).axis is Axis.ROWS:
        return finite(data, reduce_blocks(data, Block.column_moments, footprint, label=label))
    pieces = reduce_blocks(data, _column_piece, footprint, label=label, axis=Axis.COLUMNS)
    return side_by_side(data, pieces)


def side_by_side(data: Dataset, pieces: ColumnPieces) -> Moments:
    """Join the moments of blocks of whole columns."""
    origin, offset, squares = np.empty((3, data.shape[1]))
    for columns, piece in pieces:
        origin[columns], offset[columns] = piece.origin, piece.offset
        squares[columns] = piece.squares
    return finite(data, Moments(data.shape[0], origin, offset, squares))


def finite(data: Dataset, moments: Moments) -> Moments:
    """Refuse values that are finite but whose squares are not."""
    with np.errstate(over="ignore", invalid="ignore"):
        overflowed = ~np.isfinite(moments.squares + moments.count * moments.mean**2)
    if overflowed.any():
        position = int(np.argmax(overflowed))
        column = position if data.columns is None else f'"{data.columns[position]}"'
        raise DataError(
            f"{data.name}, column {column}: the values are too large to square (over 1e150). "
            "Rescale the column, or replace the code that it uses for a missing value."
        )
    return moments


def _column_footprint(data: Dataset) -> Footprint:
    return Footprint(summary=3 * 8 * data.shape[1])


def _column_piece(block: Block) -> ColumnPieces:
    return [(block.columns, block.column_moments())]
