"""The `lda` step. `scatter.py` has its solvers."""

from contextlib import suppress
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import FLOAT32
from dimpipe.base.outputs import StepFigure
from dimpipe.base.step import StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.supervised import scatter
from dimpipe.decomposition.supervised.base import FEW_COLUMNS, SupervisedProjection
from dimpipe.errors import BudgetError, DataError
from dimpipe.learners.prescan import Prescan
from dimpipe.learners.target import Target
from dimpipe.linalg.eigen import canonical_signs, leading_eigenpairs
from dimpipe.params import Count, doc, expecting
from dimpipe.stats.moments import scatters_sparsely
from dimpipe.units import counted, first_few

# Past this many columns, a scatter matrix takes longer than iteration, however many the rows.
_MOST_COLUMNS = 10_000
_TYPICAL_PASSES = 25
# An axis that separates the classes by less than this share of the first is only rounding.
_NO_SEPARATION = 1e-13


class LDA(SupervisedProjection):
    """Linear discriminant analysis: Fisher's axes, along which the classes lie furthest apart.

    The axes v solve B v = r W v, for the covariance B of the class means and W within the classes,
    and have v' W v = 1. W is shrunk towards its diagonal, so units do not matter and there may be
    more columns than rows. One pass; with thousands of columns and fewer rows, some tens.
    """

    name = "lda"
    dimensions = {
        "components": ("component", "feature"),
        "patterns": ("component", "feature"),
        "explained_variance_ratio": ("component",),
        "separation": ("component",),
        "mean": ("feature",),
    }

    n_components: Annotated[
        Count | None, doc("How many to keep. Empty keeps all: one fewer than the classes.")
    ] = None
    shrinkage: Annotated[
        Literal["auto"] | Annotated[float, Field(ge=0, le=1)] | None,
        expecting('a number from 0 to 1, or "auto"'),
        doc("How far to move the covariance towards its diagonal; auto estimates it."),
    ] = "auto"

    def prescan(self) -> Prescan:
        return Prescan(frozenset(["classification"]))

    def evaluation_defaults(self) -> dict[str, Any]:
        return {"task": "classification"}

    def plan(self, data: Dataset) -> StepPlan:
        require_rows(data, self.name)
        target = Target.of(data, self.name, "classification").varying(data)
        count, (rows, width) = self._count(data, target), data.shape
        outcome: dict[str, Any] = {"output": data.meta(count), "model_bytes": 16 * count * width}
        tall = width <= min(rows, _MOST_COLUMNS) and not scatters_sparsely(data)
        if width <= FEW_COLUMNS or tall:
            with suppress(BudgetError):
                reading = scatter.plan_from_moments(data, target)
                more = "two if the data is ill-conditioned" if data.dtype == FLOAT32 else ""
                method = "Fisher's axes, from the moments of each class"
                return StepPlan(method, 1, reading, more_passes=more, choices="moments", **outcome)
        return StepPlan(
            "Fisher's axes, by conjugate gradients (a full matrix would be slower or not fit)",
            _TYPICAL_PASSES,
            scatter.plan_by_passes(data, target),
            more_passes="typically; it stops when the measured error is small enough",
            choices="passes",
            **outcome,
        )

    def _count(self, data: Dataset, target: Target) -> int:
        """The number of axes. Refuses data that cannot give them."""
        parameters, classes, width = self.checked(), target.n_classes, data.shape[1]
        most, freedom = min(classes - 1, width), data.total_weight - classes
        count = parameters.n_components or most
        if not data.source.readable:  # a plan has seen only some of the classes
            return count
        if count > most:
            raise DataError(
                f"{data.name}: lda was asked for {counted(count, 'component')}, but {classes:,} "
                f"classes and {width:,} feature(s) allow at most {most:,}. Lower n_components."
            )
        if freedom < 1:
            raise DataError(
                f"{data.name}: every row is in a class of its own, so lda cannot measure the "
                'spread within a class. Check "target".'
            )
        if not parameters.shrinkage and width > freedom:
            raise DataError(
                f"{data.name}: without shrinkage, {counted(data.shape[0], 'row')} in {classes:,} "
                f"classes allow lda at most {counted(int(freedom), 'column')}, but there are "
                f'{width:,}. Use "shrinkage: auto", or a "pca" step before it.'
            )
        return count

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        target, shrinkage = Target.of(data, self.name, "classification"), self.checked().shrinkage
        count = self._count(data, target)
        if plan.choices == "moments":
            found = scatter.solve_from_moments(data, target, shrinkage, data.float_dtype)
        else:
            found = scatter.solve_by_passes(data, target, shrinkage)
        between, scale = found.means.between, found.means.scale
        # The axes are combinations of the solved class means, which leaves a small eigenproblem.
        small = between @ found.solved
        pairs = leading_eigenpairs((small + small.T) / 2, count)
        real = pairs.values > _NO_SEPARATION * pairs.values[0]
        mixing = pairs.vectors / np.sqrt(np.where(real, pairs.values, np.inf))
        axes = (found.solved @ mixing).T
        signs = canonical_signs(axes)[:, None]
        self.components_ = signs * axes * scale
        self.patterns_ = signs * (mixing.T @ between) / np.where(scale > 0, scale, np.inf)
        self.separation_ = pairs.values * real
        self.explained_variance_ratio_ = self.separation_ / (np.trace(small) or 1)
        self.mean_, self.n_components_ = found.means.mean, count
        self.n_classes_, self.shrinkage_ = target.n_classes, found.shrinkage
        self.solver_, self.error_estimate_ = plan.choices, found.residual

    def figures(self) -> list[StepFigure]:
        names = "Component", "Share of the variance"
        return self._figures("Variance between the classes", names, self.explained_variance_ratio_)

    def quality(self) -> str:
        return f"{self.explained_variance_ratio_.sum():.1%} of the variance between classes"

    def findings(self) -> list[str]:
        ratios = self.explained_variance_ratio_
        leading = first_few(ratios, "{:.1%}", 5)
        return [
            f"{counted(len(ratios), 'component')} with {self.quality()} ({leading})",
            f"{self.n_classes_:,} classes, shrinkage {self.shrinkage_:.2g}",
        ]

    def notices(self) -> list[str]:
        if self.error_estimate_ <= scatter.SOLVED:
            return super().notices()
        return [
            f"stopped without converging: the relative residual is {self.error_estimate_:.0e}. "
            'Raise "shrinkage".',
            *super().notices(),
        ]
