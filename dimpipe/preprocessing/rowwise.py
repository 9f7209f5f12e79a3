"""`log1p` and `normalize`: steps that edit each row by itself, and keep sparse data sparse."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import FLOAT64, Array, Matrix
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.data.row_edits import Edited, Logarithm, Scaling, cells_of, row_sizes
from dimpipe.engine.access import access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import cheapest_access, stays_sparse
from dimpipe.errors import DataError
from dimpipe.params import doc, expecting

# For each row: its sum and weight, and copies of them as they are joined and sorted.
_SUM_BYTES = 40
# Sums of weights that differ by less than this share are equal but for rounding.
_TIE = 1e-12


def edited_rows(
    data: Dataset, edit: Callable[[Matrix], None], *, by_column: bool = False
) -> Dataset:
    """The rows after `edit`, which changes a dense or CSR block in place and keeps zeros zero."""
    dtype = data.float_dtype
    density = data.density if stays_sparse(data) else None
    row_bytes = round(16 * data.shape[1] * (1 if density is None else density))
    row_map = RowMap(
        Edited(edit, dtype), data.shape[1], dtype, density, row_bytes, by_column=by_column
    )
    return data.mapped(row_map, data.columns)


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
        return edited_rows(data, Logarithm(), by_column=True)

    def inverse_transform(self, X: Any) -> Any:
        return like(X, edited_rows(self._aligned(as_dataset(X)), _exponentiate))

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def findings(self) -> list[str]:
        return ["each value x replaced with log(1 + x)"]


def _exponentiate(values: Matrix) -> None:
    np.expm1(cells_of(values), out=cells_of(values))


class Normalize(Step):
    """Scale each row to a norm of 1, or to a given sum.

    A row whose norm or sum is 0 is left as it is. It takes no pass, or one to find the median, and
    sparse data stays sparse.
    """

    name = "normalize"
    role = Role.PREPARES

    norm: Annotated[Literal["l2", "l1", "max"], doc("The norm that becomes 1.")] = "l2"
    target_sum: Annotated[
        Annotated[float, Field(gt=0)] | Literal["median"] | None,
        expecting("a positive number, or median"),
        doc(
            "Give each row this sum instead, such as 10000 for counts in cells. median is that of "
            "the fitted rows' positive sums, as in Scanpy."
        ),
    ] = None

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        if self.checked().target_sum != "median":
            return plan_without_pass(self.findings()[0], self._transform(data))
        footprint = Footprint(held=_SUM_BYTES * data.shape[0], densifies=not stays_sparse(data))
        output, reading = edited_rows(data, Scaling("sum", 1)), access(data, footprint)
        return StepPlan("rows scaled to their median sum", 1, reading, output, choices=footprint)

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        if self.checked().target_sum != "median":
            return
        sums, weights = np.hstack(reduce_blocks(data, _positive_sums, plan.choices, label="sums"))
        if not len(sums):
            raise DataError(
                f'{data.name}: no row has a positive sum, so "target_sum: median" has no value. '
                "Give normalize counts, before any step that centres them."
            )
        order = np.argsort(sums)
        below = np.cumsum(weights[order])
        # At exactly half of the weight, the median lies between two sums.
        middle = np.searchsorted(below, below[-1] / 2 * np.array([1 - _TIE, 1 + _TIE]))
        self.target_sum_ = float(sums[order[middle]].mean())

    def _scaling(self) -> Scaling:
        parameters = self.checked()
        if parameters.target_sum is None:
            return Scaling(parameters.norm, 1.0)
        median = parameters.target_sum == "median"
        return Scaling("sum", self.target_sum_ if median else parameters.target_sum)

    def _transform(self, data: Dataset) -> Dataset:
        return edited_rows(data, self._scaling())

    def findings(self) -> list[str]:
        if (scaling := self._scaling()).measure != "sum":
            return [f"rows scaled to a norm of 1 ({scaling.measure})"]
        median = ", their median" if self.target_sum == "median" else ""
        return [f"rows scaled to a sum of {scaling.size:,.10g}{median}"]


def _positive_sums(block: Block) -> list[Array]:
    """With their rows' weights under them."""
    plain = block.shift is None and block.scale is None
    sums = row_sizes("sum", block.raw if plain else block.values(FLOAT64))
    weights = np.ones(len(sums)) if block.weights is None else block.weights
    return [np.array([sums, weights])[:, sums > 0]]
