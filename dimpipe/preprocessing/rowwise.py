"""`log1p` and `normalize`: steps that edit each row by itself, and keep sparse data sparse."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix
from dimpipe.arrays.ranges import SMALLEST_VALUE
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.engine.memory import Footprint
from dimpipe.engine.rows import cheapest_access, stays_sparse
from dimpipe.params import doc

# The squares in a row that is shorter than `SMALLEST_VALUE` may underflow. Times this, they cannot.
_MAGNIFICATION = 2.0**600


def edited_rows(data: Dataset, edit: Callable[[Matrix], None], held_bytes: int = 0) -> Dataset:
    """The rows after `edit`, which changes a dense or CSR block in place and keeps zeros zero."""
    dtype = data.float_dtype
    density = data.density if stays_sparse(data) else None
    row_bytes = round(16 * data.shape[1] * (1 if density is None else density))
    function = partial(_edited, edit, dtype)
    row_map = RowMap(function, data.shape[1], dtype, density, row_bytes, held_bytes)
    return data.mapped(row_map, data.columns)


def _edited(edit: Callable[[Matrix], None], dtype: DType, block: Block) -> Matrix:
    values = block.values(dtype)
    if isinstance(values, np.ndarray):  # CSR values are a copy already
        copy = block.workspace.like("edited", values, dtype)
        copy[...] = values
        values = copy
    edit(values)
    return values


def plan_without_pass(method: str, output: Dataset, model_bytes: int = 0) -> StepPlan:
    access = cheapest_access(output, Footprint())
    return StepPlan(method, passes=0, access=access, output=output, model_bytes=model_bytes)


class Log1p(Step):
    """Replace each value x with log(1 + x).

    Values must be over -1. It takes no pass, and sparse data stays sparse.
    """

    name = "log1p"
    role = Role.PREPARES
    invertible = True
    takes_negative = False

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        return plan_without_pass(self.findings()[0], self._transform(data))

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        pass

    def _transform(self, data: Dataset) -> Dataset:
        return edited_rows(data, partial(_each_value, np.log1p))

    def inverse_transform(self, X: Any) -> Any:
        return like(X, edited_rows(self._aligned(as_dataset(X)), partial(_each_value, np.expm1)))

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def findings(self) -> list[str]:
        return ["each value x replaced with log(1 + x)"]


def _each_value(function: Callable[..., Any], values: Matrix) -> None:
    cells = values if isinstance(values, np.ndarray) else values.data
    with np.errstate(divide="ignore"):  # the pass refuses the infinity, and names its row
        function(cells, out=cells)


class Normalize(Step):
    """Scale each row to a norm of 1, or to a given sum.

    A row whose norm or sum is 0 is left as it is. It takes no pass, and sparse data stays sparse.
    """

    name = "normalize"
    role = Role.PREPARES

    norm: Annotated[Literal["l2", "l1", "max"], doc("The norm that becomes 1.")] = "l2"
    target_sum: Annotated[
        Annotated[float, Field(gt=0)] | None,
        doc("Give each row this sum instead, such as 10000 for counts in cells."),
    ] = None

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        return plan_without_pass(self.findings()[0], self._transform(data))

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        pass

    def _transform(self, data: Dataset) -> Dataset:
        parameters = self.checked()
        measure = parameters.norm if parameters.target_sum is None else "sum"
        return edited_rows(data, partial(_normalize, measure, parameters.target_sum or 1))

    def findings(self) -> list[str]:
        parameters = self.checked()
        if parameters.target_sum is None:
            return [f"rows scaled to a norm of 1 ({parameters.norm})"]
        return [f"rows scaled to a sum of {parameters.target_sum:,.10g}"]


def _normalize(measure: str, size: float, values: Matrix) -> None:
    cells = values if isinstance(values, np.ndarray) else values.data
    sizes = _sizes(measure, values)
    if measure == "l2" and cells.dtype == FLOAT64 and (short := sizes < SMALLEST_VALUE).any():
        cells *= _for_each_cell(np.where(short, _MAGNIFICATION, 1), values)
        sizes = _sizes(measure, values)
    # A size that overflowed gives NaN, which the next step reports, and not a row of zeros.
    divisors = np.where(np.isinf(sizes), np.nan, sizes / size)
    divisors[sizes == 0] = 1
    cells /= _for_each_cell(divisors, values)


def _sizes(measure: str, values: Matrix) -> Array:
    """Each row's sum or norm, in float64."""
    dense = isinstance(values, np.ndarray)
    cells = values if dense else values.data
    term = {"sum": np.positive, "l2": np.square, "l1": np.abs, "max": np.abs}[measure]
    terms = term(cells, dtype=FLOAT64)
    combine = np.maximum if measure == "max" else np.add
    sizes = combine.reduce(terms, axis=1) if dense else _by_row(combine, terms, values.indptr)
    return np.sqrt(sizes) if measure == "l2" else sizes


def _for_each_cell(of_rows: Array, values: Matrix) -> Array:
    if isinstance(values, np.ndarray):
        return of_rows[:, None]
    return np.repeat(of_rows, np.diff(values.indptr))


def _by_row(combine: np.ufunc, terms: Array, indptr: Array) -> Array:
    sizes, filled = np.zeros(len(indptr) - 1), np.diff(indptr) > 0
    sizes[filled] = combine.reduceat(terms, indptr[:-1][filled])
    return sizes
