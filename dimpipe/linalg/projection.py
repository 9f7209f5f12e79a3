"""Multiplies every row by a matrix, reading whichever way the layout allows."""

from dataclasses import replace
from functools import partial

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.engine.memory import Footprint, fits
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import plan_writing
from dimpipe.errors import BudgetError
from dimpipe.storage.source import Axis


def project(
    data: Dataset, factor: Array, columns: Array | None = None, dtype: DType | None = None
) -> Dataset:
    """`data @ factor`, in the precision of `factor`.

    The result is lazy. But if the input cannot be read by rows without a scratch copy, and the
    result fits in memory, it is computed now, as a sum over blocks of columns.
    """
    width, dtype = factor.shape[1], dtype or data.float_dtype
    lazy = _lazy_product(data, factor, columns, dtype)
    footprint = Footprint(
        line=factor.itemsize * width, summary=8 * data.shape[0] * width, held=factor.nbytes
    )
    by_columns = Axis.COLUMNS in data.axes and not data.sparse
    if not (by_columns and _needs_copy(lazy) and fits(data, footprint, Axis.COLUMNS)):
        return lazy
    summarize = partial(_share_of_product, factor)
    rows = reduce_blocks(data, summarize, footprint, label="projecting", axis=Axis.COLUMNS)
    return data.with_values(rows.astype(dtype, copy=False), columns)


def _lazy_product(data: Dataset, factor: Array, columns: Array | None, dtype: DType) -> Dataset:
    width = factor.shape[1]
    # A pending scale is folded into the factor here, instead of once for every block.
    if data.view.scale is not None:
        factor = (factor / data.view.scale[:, None]).astype(factor.dtype)
        data = replace(data, view=replace(data.view, scale=None), moments=None)
    row_map = RowMap(
        partial(_product, factor, dtype),
        width,
        dtype,
        row_bytes=factor.itemsize * width,
        held_bytes=factor.nbytes,
        affine=(factor, 0.0),
    )
    return data.mapped(row_map, columns)


def _needs_copy(data: Dataset) -> bool:
    try:
        return plan_writing(data).scratch > 0
    except BudgetError:
        return True


def _product(factor: Array, dtype: DType, block: Block) -> Array:
    return block.times(factor).astype(dtype, copy=False)


def _share_of_product(factor: Array, block: Block) -> Array:
    return block.times(factor[block.columns]).astype(FLOAT64, copy=False)
