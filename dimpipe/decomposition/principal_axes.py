"""What `pca`, `svd` and `ica` share: the leading axes, by the solvers of `linalg.spectrum`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, roundoff
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.step import StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.data.residuals import as_sparse
from dimpipe.decomposition.base import ComponentStep
from dimpipe.engine.persist import cache_bytes
from dimpipe.errors import BudgetError, DimpipeError, JobError
from dimpipe.linalg.eigen import NEGLIGIBLE
from dimpipe.linalg.projection import project
from dimpipe.linalg.spectrum.planning import (
    KRYLOV_PASSES,
    Solver,
    SolverPlan,
    expected_components,
    plan_solvers,
)
from dimpipe.linalg.spectrum.problem import TOLERANCE, Eigenproblem
from dimpipe.linalg.spectrum.solve import Spectrum, leading_spectrum
from dimpipe.linalg.spectrum.whitening import plan_refinement, whiten
from dimpipe.params import Count, Fraction, Seed, doc, expecting
from dimpipe.storage.source import Axis
from dimpipe.units import counted, first_few

# Centring the scores instead of the rows is quicker, and costs at most one digit as long as
# uncentred rows have no more than this many times the squared length of centred ones.
_SMALL_SHIFT = 100

_REASONS = {
    "covariance": "few enough columns for it",
    "gram": "far fewer rows than columns",
    "randomized": "a full matrix of either side would be slower or would not fit",
}

CountOrFraction = Annotated[
    Count | Fraction | None,
    expecting("a whole number from 1, or a fraction of the variance between 0 and 1"),
    doc("How many to keep, or the fraction of the variance to reach. Empty keeps all."),
]


@dataclass(frozen=True)
class PCAChoices:
    solvers: list[SolverPlan]
    """The solver to try first, and its fallbacks."""
    refinement: SolverPlan | BudgetError | None
    """What `plan_refinement` gave, if the output is to be whitened."""


class LinearProjection(ComponentStep):
    """What `pca` and `svd` share: finding the leading axes, and projecting rows onto them."""

    dimensions = {
        "components": ("component", "feature"),
        "explained_variance": ("component",),
        "explained_variance_ratio": ("component",),
        "singular_values": ("component",),
        "whitening_scale": ("component",),
        "mean": ("feature",),
    }

    n_components: CountOrFraction = None
    whiten: Annotated[bool, doc("Scale each output column to a variance of 1.")] = False
    solver: Annotated[Solver, doc("auto chooses from shape, layout, budget and conditioning.")] = (
        "auto"
    )
    random_state: Seed = None

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        return self._plan_axes(self._problem(data))

    def _plan_axes(self, problem: Eigenproblem) -> StepPlan:
        data, parameters = problem.data, self.checked()
        if parameters.solver == "gram" and Axis.COLUMNS not in data.axes:
            raise JobError(
                f'{self.name}: the "gram" solver reads by columns, which it cannot after a step '
                'that computes new rows. Use "solver: auto".'
            )
        solvers = plan_solvers(problem, parameters.solver)
        first, count = solvers[0], expected_components(problem)
        passes = {"randomized": KRYLOV_PASSES, "tsqr": 2}.get(first.solver, 1)
        if first.access.axis is Axis.COLUMNS:
            passes += 1  # to turn left singular vectors into axes
        peak, more = max(solver.access.peak for solver in solvers), ""
        if first.solver == "randomized":
            peak += cache_bytes(data, peak)
            more = "typically; it stops when the measured error is small enough"
        elif len(solvers) > 1 or parameters.whiten:
            more = "more if the data is ill-conditioned"
        why = _REASONS[first.solver] if parameters.solver == "auto" else "as asked"
        return StepPlan(
            f"{first.describe()} ({why})",
            passes,
            replace(first.access, peak=peak),
            output=data.meta(count),
            more_passes=more,
            model_bytes=8 * (count + 1) * (data.shape[1] + len(self.dimensions)),
            scatter=first.precision if first.solver == "covariance" else None,
            choices=PCAChoices(solvers, plan_refinement(problem) if parameters.whiten else None),
        )

    def _problem(self, data: Dataset) -> Eigenproblem:
        wanted = self._checked_count(data, min(data.shape))
        return Eigenproblem(as_sparse(data), self.centers, wanted, self.checked().random_state or 0)

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        problem, choices = self._problem(data), plan.choices
        spectrum = leading_spectrum(problem, choices.solvers)
        return self._training_rows(data, self._learn_axes(problem, spectrum, choices.refinement))

    def _learn_axes(
        self,
        problem: Eigenproblem,
        spectrum: Spectrum,
        refinement: SolverPlan | DimpipeError | None,
    ) -> Spectrum:
        """Learn from the spectrum, and return it as whitening may have refined it."""
        if refinement is not None:
            spectrum, self.whitening_scale_ = whiten(problem, spectrum, refinement)
        moments = spectrum.moments
        self.components_, self.singular_values_ = spectrum.axes, spectrum.singular_values
        self.mean_, self.n_samples_ = moments.mean, round(moments.count)
        self.n_components_ = len(spectrum.axes)
        self.solver_, self.error_estimate_ = spectrum.solver, spectrum.error
        self.explained_variance_ = spectrum.variances
        self.total_variance_ = float(moments.variance.sum())
        self.explained_variance_ratio_ = self.explained_variance_ / (self.total_variance_ or 1)
        unexplained = problem.squares(moments).sum() - np.sum(spectrum.singular_values**2)
        self.reconstruction_error_ = float(max(unexplained, 0) / moments.count)
        return spectrum

    def _training_rows(self, data: Dataset, spectrum: Spectrum) -> Dataset | None:
        if spectrum.scores is not None:
            scores = (spectrum.scores * self._output_scale()).astype(data.float_dtype)
            return data.with_values(scores, self._numbered(self.n_components_))
        cached = spectrum.data.source is not data.source
        return self._transform(spectrum.data) if cached else None

    def _transform(self, data: Dataset) -> Dataset:
        data = self._centered(as_sparse(data))
        # The mean squared length of a row, after the pending shift and before it.
        shifted = self.total_variance_ + (0 if self.centers else self.mean_ @ self.mean_)
        unshifted = shifted + data.view.squared_shift()
        # Sparse rows are always multiplied before they are shifted.
        fits_float32 = self._suits_float32(unshifted if data.sparse else shifted)
        precision = FLOAT32 if data.float_dtype == FLOAT32 and fits_float32 else FLOAT64
        harmless = precision == FLOAT64 or self._suits_float32(unshifted)
        if harmless and unshifted <= _SMALL_SHIFT * shifted:
            data = data.shifting_products()
        factor = np.empty(self.components_.T.shape, precision)
        np.multiply(self._score_weights(), self._output_scale(), out=factor)
        return project(data, factor, self._numbered(self.n_components_))

    def _score_weights(self) -> Array:
        """What a centred row is multiplied by to give its scores, before any whitening."""
        return self.components_.T

    def _axis_variances(self) -> Array:
        """The variances along the orthogonal axes that the solver found."""
        return self.explained_variance_

    def _kept_share(self) -> float:
        return float(self._axis_variances().sum() / (self.total_variance_ or 1))

    def quality(self) -> str:
        return f"{self._kept_share():.1%} of the variance"

    def _patterns(self) -> Array:
        scale = self._output_scale()
        return self.components_ / np.where(scale > 0, scale, np.inf)[:, None]

    def reconstruction_error(self, X: Any) -> Any:
        """Each row's squared distance from its reconstruction."""
        data = self._centered(self._aligned(as_dataset(X)))
        function = partial(_squared_distance, self._score_weights(), self.components_)
        row_map = RowMap(function, 1, FLOAT64, row_bytes=24 * data.shape[1])
        distances = like(X, data.mapped(row_map))
        return distances if isinstance(distances, Dataset) else distances[:, 0]

    def _output_scale(self) -> Array:
        """The factor for each score. Whitening gives 0 to a component that has no variance."""
        if not self.checked().whiten:
            return np.ones(self.n_components_)
        if hasattr(self, "whitening_scale_"):
            return self.whitening_scale_
        # Models stored before `whitening_scale_` existed must transform as they did then.
        variance = self.explained_variance_
        return 1 / np.sqrt(np.where(variance > NEGLIGIBLE * variance.max(), variance, np.inf))

    def _suits_float32(self, size: float) -> bool:
        """Whether, in rows of this squared length, float32 rounding is tiny beside any score."""
        spread = self._axis_variances().min()
        exact_enough = size * roundoff(FLOAT32) ** 2 < spread * (TOLERANCE / 10) ** 2
        return exact_enough and squares_suit_float32(np.array([size, spread]))

    def nested_parameter(self) -> str | None:
        return "n_components" if isinstance(self.checked().n_components, int) else None

    def findings(self) -> list[str]:
        ratios = self.explained_variance_ratio_
        kept = counted(len(ratios), "component")
        leading = first_few(ratios, "{:.1%}", 5)
        zeros = np.count_nonzero(self._output_scale() == 0)
        remark = f"; {zeros:,} with none, written as zeros" if zeros else ""
        return [
            f"{kept} with {self._kept_share():.1%} of the variance ({leading}){remark}",
            f"{self.solver_} solver, estimated relative error {self.error_estimate_:.0e}",
        ]

    def notices(self) -> list[str]:
        if self.total_variance_ == 0:
            return ["every column is constant, so the components mean nothing."]
        if self.error_estimate_ <= TOLERANCE:
            return []
        return [
            f"the smallest variances may be off by {self.error_estimate_:.0e}, relative, with the "
            f"{self.solver_} solver. {self._remedy()}, or ask for fewer components."
        ]

    def _remedy(self) -> str:
        return "Give it more memory" if self.solver == "auto" else 'Use "solver: auto"'


def _squared_distance(weights: Array, axes: Array, block: Block) -> Array:
    rows = block.dense()
    residual = rows - (rows @ weights) @ axes
    return np.einsum("ij,ij->i", residual, residual)[:, None]
