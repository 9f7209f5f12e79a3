"""What steps share that change each row by itself and keep sparse data sparse."""

from collections.abc import Callable
from functools import partial

from dimpipe.arrays.core import DType, Matrix
from dimpipe.base.step import StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.engine.memory import Footprint
from dimpipe.engine.rows import cheapest_access, stays_sparse


def edited_rows(data: Dataset, edit: Callable[[Matrix], None], held_bytes: int = 0) -> Dataset:
    """`edit` changes in place a copy of each block, dense or CSR. It must leave zeros zero."""
    dtype, density = data.float_dtype, data.density if stays_sparse(data) else None
    row_bytes = round(16 * data.shape[1] * (1 if density is None else density))
    function = partial(_edited, edit, dtype)
    row_map = RowMap(function, data.shape[1], dtype, density, row_bytes, held_bytes)
    return data.mapped(row_map, data.columns)


def _edited(edit: Callable[[Matrix], None], dtype: DType, block: Block) -> Matrix:
    values = block.values(dtype)
    if not block.sparse or block.shift is not None:
        copy = block.workspace.like("edited", values, dtype)
        copy[...] = values
        values = copy
    edit(values)
    return values


def plan_without_pass(method: str, output: Dataset, model_bytes: int = 0) -> StepPlan:
    access = cheapest_access(output, Footprint())
    return StepPlan(method, passes=0, access=access, output=output, model_bytes=model_bytes)
