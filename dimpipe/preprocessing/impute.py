"""The `impute` step."""

from functools import partial
from typing import Annotated, Literal

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import access
from dimpipe.params import doc
from dimpipe.preprocessing.medians import TYPICAL_PASSES, median_footprint, medians
from dimpipe.preprocessing.rowwise import edited_rows
from dimpipe.stats.column_stats import column_stats, column_stats_footprint
from dimpipe.units import counted


class Impute(Step):
    """Fill each missing value with its column's mean or median, or with a constant.

    One pass; the median is exact, and takes about three more. Put it first: other steps refuse
    missing values.
    """

    name = "impute"
    role = Role.PREPARES
    takes_missing = True
    dimensions = {"statistics": ("feature",), "n_missing": ("feature",)}

    strategy: Annotated[Literal["mean", "median", "constant"], doc("What fills a gap.")] = "mean"
    fill_value: Annotated[
        float, doc("The constant. It also fills a column that has no values at all.")
    ] = 0.0

    def plan(self, data: Dataset) -> StepPlan:
        strategy, width = self.checked().strategy, data.shape[1]
        median = strategy == "median"
        return StepPlan(
            f"gaps filled with the {strategy}",
            passes=1 + median * TYPICAL_PASSES,
            access=access(data, median_footprint(data) if median else column_stats_footprint(data)),
            output=_filled(data, np.zeros(width)),
            more_passes="typically" * median,
            model_bytes=16 * width,
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        parameters, found = self.checked(), column_stats(data)
        counts = data.shape[0] - found.missing
        if parameters.strategy == "median":
            middles = medians(data.allowing_missing(), found)
        else:  # clipping keeps a constant column constant, whatever the rounding of its sum
            middles = np.clip(found.total / np.maximum(counts, 1), found.lowest, found.highest)
        constant = (counts == 0) | (parameters.strategy == "constant")
        self.statistics_ = np.where(constant, parameters.fill_value, middles)
        self.n_missing_, self.n_samples_seen_ = found.missing, data.shape[0]

    def _transform(self, data: Dataset) -> Dataset:
        return _filled(data, self.statistics_)

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def findings(self) -> list[str]:
        return [describe_gaps(self.n_missing_)]

    def notices(self) -> list[str]:
        if empty := int(np.count_nonzero(self.n_missing_ == self.n_samples_seen_)):
            return [f"{counted(empty, 'column')} had no values, and became constant."]
        return []


def describe_gaps(missing: Array) -> str:
    gaps, columns = int(missing.sum()), int(np.count_nonzero(missing))
    return f"{counted(gaps, 'missing value')} filled, in {counted(columns, 'column')}"


def _filled(data: Dataset, statistics: Array) -> Dataset:
    return edited_rows(data.allowing_missing(), partial(_fill, statistics), statistics.nbytes)


def _fill(statistics: Array, values: Matrix) -> None:
    if isinstance(values, np.ndarray):
        np.copyto(values, statistics, where=np.isnan(values))
    else:
        gaps = np.isnan(values.data)
        values.data[gaps] = statistics[values.indices[gaps]]
