"""The `standardize` step."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array, DType
from dimpipe.arrays.moments import Moments
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.step import Role, StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.data.row_edits import Clipping
from dimpipe.data.variants import ploidy_of
from dimpipe.engine.access import access
from dimpipe.engine.rows import stays_sparse
from dimpipe.errors import DataError
from dimpipe.params import doc, mistake_at
from dimpipe.preprocessing.rowwise import edited_rows
from dimpipe.stats.moments import (
    check_spreads,
    column_moments,
    plan_column_moments,
    scatter_footprint,
    scatter_moments,
)
from dimpipe.stats.updatable import SeenRows, Updatable
from dimpipe.units import counted

# Imputed dosages and float32 sums may pass the ends of their range by this much.
_COUNT_SLACK = 1e-6


class Standardize(Updatable):
    """Give every column a mean of 0 and a variance of 1.

    z = (x - mean) / sd, with n - 1 in the variance. A constant column becomes zeros. One pass,
    shared with a `pca`, `svd` or `covariance` that follows; sparse data stays sparse for them.
    With `clip` the pass is not shared.
    A category's indicator of share p is divided by sqrt(p n / (n - 1)), so `pca` then gives FAMD.
    """

    name = "standardize"
    role = Role.PREPARES
    invertible = True
    dimensions = {"mean": ("feature",), "var": ("feature",), "scale": ("feature",)}

    with_mean: Annotated[bool, doc("Subtract each column's mean.")] = True
    with_std: Annotated[bool, doc("Divide each column by its standard deviation.")] = True
    scale: Annotated[
        Literal["sd", "binomial"],
        doc("binomial is for allele counts: it divides by sqrt(2p(1 - p)), where p is mean / 2."),
    ] = "sd"
    clip: Annotated[
        Annotated[float, Field(gt=0)] | None,
        doc("Cut z off at plus and minus this, as Scanpy's max_value; if not centred, only above."),
    ] = None

    @property
    def shares_moments(self) -> bool:  # type: ignore[override]
        return self.clip is None

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        if parameters.scale != "sd" and not parameters.with_std:
            raise mistake_at(("scale",), 'scale does nothing with "with_std: false". Remove one.')
        return parameters

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        require_rows(data, self.name)
        width = data.shape[1]
        return StepPlan(
            "means and variances",
            passes=int(data.moments is None),
            access=plan_column_moments(data),
            output=self._standardized(data, np.zeros(width), np.ones(width)),
            model_bytes=3 * 8 * width,
        )

    def plan_with_scatter(self, data: Dataset, plan: StepPlan, precision: DType) -> StepPlan:
        reading = access(data, scatter_footprint(data, precision))
        return replace(plan, passes=1, access=reading, scatter=precision)

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset:
        moments = (
            column_moments(data) if plan.scatter is None else scatter_moments(data, plan.scatter)
        )
        self._learn(data, moments)
        self._remember(SeenRows.of(data, moments))
        return self._transform(replace(data, moments=moments))

    def _learn(self, data: Dataset, moments: Moments) -> None:
        if self.checked().with_std:
            check_spreads(data, moments)
        spreads = _spreads(data, moments)
        if self.checked().scale == "binomial":
            spreads = _binomial_spreads(data, moments, spreads)
        self.mean_, self.var_ = moments.mean, moments.variance
        self.scale_ = np.where((self.var_ > 0) & (spreads > 0), spreads, 1.0)
        self.n_samples_seen_ = round(moments.count)

    def _learn_merged(self, data: Dataset, seen: SeenRows) -> None:
        self._learn(data, seen.moments)

    def _mean_and_scatter(self, count: float) -> tuple[Array, Array]:
        return self.mean_, self.var_ * (count - 1)

    def _transform(self, data: Dataset) -> Dataset:
        return self._standardized(data, self.mean_, self.scale_)

    def _standardized(self, data: Dataset, mean: Array, spread: Array) -> Dataset:
        parameters = self.checked()
        shift = mean if parameters.with_mean else None
        scale = spread if parameters.with_std else None
        if (most := parameters.clip) is None:
            return data.rescaled(shift, scale)
        least = -most if parameters.with_mean else -np.inf
        if not stays_sparse(data):
            clip = partial(_clip, least, most)
            return edited_rows(data.rescaled(shift, scale), clip, by_column=True)
        # Clipping the values before their shift leaves them sparse.
        units = np.ones(len(mean)) if scale is None else scale
        low, high = (end * units + (0 if shift is None else shift) for end in (least, most))
        shift = None if shift is None else shift - np.clip(0, low, high)
        return edited_rows(data, Clipping(low, high)).rescaled(shift, scale)

    def inverse_transform(self, X: Any) -> Any:
        data, parameters = self._aligned(as_dataset(X)), self.checked()
        if parameters.with_std:
            data = data.rescaled(None, 1 / self.scale_)
        return like(X, data.rescaled(-self.mean_) if parameters.with_mean else data)

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def findings(self) -> list[str]:
        constant = int(np.count_nonzero(self.var_ == 0))
        remark = f", {constant:,} of them constant" if constant else ""
        return [f"{counted(len(self.var_), 'column')}{remark}"]


def _clip(least: float, most: float, values: Array) -> None:
    values.clip(least, most, out=values)


def _spreads(data: Dataset, moments: Moments) -> Array:
    """Each column's standard deviation; for an indicator, the root mean square.

    That is measured from the value for the other levels, which an earlier step may have shifted.
    """
    spreads, view = np.sqrt(moments.variance), data.view
    if data.schema is None or not (indicators := data.schema.is_indicator).any():
        return spreads
    means = moments.mean
    if view.shift is not None:
        means = means + (view.shift if view.scale is None else view.shift / view.scale)
    correction = np.sqrt(moments.count / (moments.count - 1))
    return np.where(indicators, np.hypot(spreads, correction * means), spreads)


def _binomial_spreads(data: Dataset, moments: Moments, of_indicators: Array) -> Array:
    """The spread of a count of alleles that are drawn independently (Patterson et al., 2006)."""
    mean, ploidy = moments.mean, ploidy_of(data.var)
    counts = np.ones(len(mean), bool) if data.schema is None else ~data.schema.is_indicator
    # Values between 0 and the ploidy can have no more variance than this.
    most = mean * (ploidy - mean)
    if len(odd := np.flatnonzero(counts & (moments.squares / moments.count > most + _COUNT_SLACK))):
        column = odd[0] if data.columns is None else f'"{data.columns[odd[0]]}"'
        raise DataError(
            f'{data.name}, column {column}: "scale: binomial" is for allele counts, but some '
            f"values lie outside 0 to {ploidy}. Name any code for a missing call under "
            '"missing_values", and put no step that rescales before this one.'
        )
    return np.where(counts, np.sqrt(np.maximum(most, 0) / ploidy), of_indicators)
