"""The `log1p` step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.preprocessing.rowwise import edited_rows, plan_without_pass


class Log1p(Step):
    """Replace each value x with log(1 + x).

    Values must be over -1. It takes no pass, and sparse data stays sparse.
    """

    name = "log1p"
    role = Role.PREPARES
    invertible = True
    takes_negative = False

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
    with np.errstate(divide="ignore"):  # the pass names the row
        function(cells, out=cells)
