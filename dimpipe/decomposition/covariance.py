"""The `covariance` step."""

from dataclasses import replace
from typing import Any

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.moments import Moments
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.outputs import Correlations, ModelTable, StepFigure
from dimpipe.base.step import Role, StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import access
from dimpipe.registry import unique_names
from dimpipe.stats.moments import check_spreads, scatter_footprint, scatter_moments
from dimpipe.stats.updatable import SeenRows, Updatable
from dimpipe.units import counted


class Covariance(Updatable):
    """The covariance and correlation matrices of the columns. Rows go on unchanged.

    One pass, in float64, with n - 1 as the divisor. Memory grows as the square of the columns.
    """

    name = "covariance"
    dimensions = {
        "location": ("feature",),
        "covariance": ("feature", "other_feature"),
        "correlation": ("feature", "other_feature"),
    }
    shares_moments = True
    role = Role.DESCRIBES
    invertible = True
    squares_to_update = 6

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        require_rows(data, self.name)
        footprint = scatter_footprint(data, FLOAT64)
        return StepPlan(
            "the scatter matrix of each block, merged in float64",
            passes=1,
            access=access(data, replace(footprint, finish=4 * footprint.summary)),
            output=data,
            model_bytes=2 * footprint.summary,
            scatter=FLOAT64,
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset:
        moments = scatter_moments(data)
        self._learn(data, moments)
        self._remember(SeenRows.of(data, moments))
        return replace(data, moments=moments)

    def _learn(self, data: Dataset, moments: Moments) -> None:
        check_spreads(data, moments)
        self.location_, self.covariance_ = moments.mean, moments.scatter / (moments.count - 1)
        self.n_samples_ = round(moments.count)
        constant = moments.variance == 0
        self.covariance_[constant] = self.covariance_[:, constant] = 0
        spread = np.where(constant, 1, np.sqrt(moments.variance))
        self.correlation_ = self.covariance_ / spread
        self.correlation_ /= spread[:, None]
        np.clip(self.correlation_, -1, 1, out=self.correlation_)
        np.fill_diagonal(self.correlation_, 1)

    def _learn_merged(self, data: Dataset, seen: SeenRows) -> None:
        self._learn(data, seen.moments)

    def _mean_and_scatter(self, count: float) -> tuple[Array, Array]:
        return self.location_, self.covariance_ * (count - 1)

    def _transform(self, data: Dataset) -> Dataset:
        return data

    def inverse_transform(self, X: Any) -> Any:
        return like(X, self._aligned(as_dataset(X)))

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def tables(self) -> dict[str, ModelTable]:
        labels = self.feature_labels()
        names = unique_names(list(map(str, labels["feature"])))
        matrices = {"covariance": self.covariance_, "correlation": self.correlation_}
        return super().tables() | {
            what: ModelTable(labels, dict(zip(names, matrix, strict=True)))
            for what, matrix in matrices.items()
        }

    def figures(self) -> list[StepFigure]:
        return [Correlations(self.correlation_)] if len(self.correlation_) > 1 else []

    def findings(self) -> list[str]:
        width = len(self.covariance_)
        return [f"{width:,} x {width:,} covariance and correlation matrices"]

    def notices(self) -> list[str]:
        constant = int(np.count_nonzero(self.covariance_.diagonal() == 0))
        if not constant:
            return []
        return [f"correlations are given as 0 for {counted(constant, 'constant column')}."]
