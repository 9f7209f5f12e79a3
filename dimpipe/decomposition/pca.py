"""The `pca` and `svd` steps."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.moments import Moments
from dimpipe.base.outputs import Curve, ModelTable, StepFigure
from dimpipe.base.step import StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.data.residuals import as_sparse
from dimpipe.decomposition import north
from dimpipe.decomposition.correlations import count_supported, find_correlations, plan_correlations
from dimpipe.decomposition.principal_axes import CountOrFraction, LinearProjection
from dimpipe.decomposition.rotation import rotation_matrix
from dimpipe.engine.access import access
from dimpipe.engine.rows import output_bytes
from dimpipe.engine.session import reserving
from dimpipe.errors import BudgetError, DataError, listing
from dimpipe.linalg.eigen import NEGLIGIBLE, canonical_signs
from dimpipe.linalg.spectrum.problem import Eigenproblem
from dimpipe.linalg.spectrum.solve import Spectrum, leading_spectrum, spectrum_of_moments
from dimpipe.params import Count, Fraction, doc, expecting
from dimpipe.stats.moments import scatter_footprint, scatter_moments
from dimpipe.stats.updatable import SeenRows, Updatable
from dimpipe.units import MB

# The scatter matrix of this many columns takes 32 MB.
_MOST_SAVED_COLUMNS = 2000
# An update holds the old, new and merged scatter matrices, and LAPACK's copies and workspace.
_SQUARES_TO_UPDATE = 9
# So few scores can be kept without a place in the plan.
_MOST_KEPT_SCORES = 8 * MB


class PCA(Updatable, LinearProjection):
    """Principal component analysis: the directions of greatest variance.

    Rows become (x - mean) @ components.T, with the training mean; after a rotation, the scores that
    rebuild them from the components. One pass for tall data, two or three for wide data, and about
    six when both sides are large. Sparse data is centred without filling it.
    """

    name = "pca"
    dimensions = LinearProjection.dimensions | {
        "explained_variance_error": ("component",),
        "autocorrelation": ("component",),
        "score_weights": ("feature", "component"),
        "scatter": ("feature", "other_feature"),
    }
    squares_to_update = _SQUARES_TO_UPDATE

    n_components: Annotated[
        Count | Fraction | Literal["auto"] | None,
        expecting("a whole number from 1, or a fraction of the variance between 0 and 1, or auto"),
        doc(
            "How many to keep, or the fraction of the variance to reach. auto keeps those that "
            "beat shuffled data (parallel analysis), and empty keeps all."
        ),
    ] = None  # type: ignore[assignment]
    rotation: Annotated[
        Literal["none", "varimax", "promax"] | None,
        doc("Turn the components to simpler patterns. promax lets their scores correlate."),
    ] = "none"
    save_moments: Annotated[
        bool | Literal["auto"],
        doc("Keep the scatter matrix, for updates. auto does so up to 2,000 columns."),
    ] = "auto"

    @property
    def _rotates(self) -> bool:
        return self.rotation not in (None, "none")

    def plan(self, data: Dataset) -> StepPlan:
        if self.n_components == "auto":
            return self._plan_counting(data)
        plan = self._plan_saving(self._problem(data))
        if north.stated_times(data):
            more = filter(None, [plan.more_passes, "up to one more if rows are in order of time"])
            plan = replace(plan, more_passes="; ".join(more))
        return plan

    def _plan_saving(self, problem: Eigenproblem) -> StepPlan:
        """The plan for the axes. It has `held_bytes` if the scatter matrix is to be saved."""
        plan, saves = self._plan_axes(problem), self.checked().save_moments
        if saves is True:
            return self._plan_with_moments(problem)
        # Where Krylov iteration is the quickest, the scatter matrix would cost more than the fit.
        solver = plan.choices.solvers[0].solver
        if saves and problem.data.shape[1] <= _MOST_SAVED_COLUMNS and solver != "randomized":
            with suppress(BudgetError):
                saving = self._plan_with_moments(problem)
                if saving.method == plan.method and saving.access.scratch == plan.access.scratch:
                    return saving
        return plan

    def _plan_with_moments(self, problem: Eigenproblem) -> StepPlan:
        footprint = scatter_footprint(problem.data, FLOAT64)
        square = footprint.summary
        with reserving(square):
            plan = self._plan_axes(problem)
            if plan.scatter is None:  # the matrix takes a pass of its own
                with reserving(plan.model_bytes):
                    own = access(problem.data, footprint)
                peak = max(plan.access.peak, own.peak)
                scratch = max(plan.access.scratch, own.scratch)
                reading = replace(plan.access, peak=peak, scratch=scratch)
                plan = replace(plan, passes=plan.passes + 1, access=reading)
        return replace(plan, held_bytes=square, model_bytes=plan.model_bytes + square)

    def _plan_counting(self, data: Dataset) -> StepPlan:
        require_rows(data, self.name)
        if categorical := [category.name for category in data.categories]:
            raise DataError(
                f'{data.name}: "n_components: auto" cannot take categorical columns '
                f"({listing(categorical)}), since levels that exclude each other would pass for "
                "components. Give a count or a fraction."
            )
        counting = plan_correlations(data, counting=True)
        # Hardly more than half of the eigenvalues can be above those of shuffled columns.
        axes = self._plan_axes(self._problem_of(data, max(min(data.shape) // 2, 1)))
        shared = counting.scatter is not None and axes.scatter is not None
        return replace(
            axes,
            method=f"parallel analysis of {counting.method}, then the leading axes",
            passes=axes.passes + (not shared),
            access=max(counting.access, axes.access, key=lambda way: way.peak),
            more_passes="more if the count is in doubt, or the data is ill-conditioned",
            scatter=counting.scatter,
        )

    def _problem_of(self, data: Dataset, wanted: int | float) -> Eigenproblem:
        return Eigenproblem(as_sparse(data), True, wanted, self.checked().random_state or 0)

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        if self.n_components == "auto":
            moments, correlation = find_correlations(data, plan)
            varies = np.count_nonzero(moments.varies) > 1
            self.n_supported_ = count_supported(data, moments, correlation) if varies else 0
            problem = self._problem_of(replace(data, moments=moments), max(self.n_supported_, 1))
            del correlation
            plan = self._plan_axes(problem)
        else:
            problem = replace(self._problem(data), keeps_scatter=plan.held_bytes > 0)
        spectrum = leading_spectrum(problem, plan.choices.solvers)
        spectrum = self._learn_components(problem, spectrum, plan.choices.refinement)
        if problem.keeps_scatter:
            moments = spectrum.scatter or scatter_moments(spectrum.data)
            self.scatter_ = moments.scatter
            self._remember(SeenRows.of(data, moments))
        rows = self._training_rows(data, spectrum)
        if north.in_time_order(data):
            rows = rows or self._transform(data)
            scores = rows if spectrum.scores is None else spectrum.scores
            if isinstance(scores, Dataset) and output_bytes(rows) <= _MOST_KEPT_SCORES:
                # Kept, they are written without another reading of the input.
                scores = rows.to_numpy()
                rows = data.with_values(scores, rows.columns)
            self.autocorrelation_ = north.autocorrelation(scores)
        self._learn_errors(data.effective_size)
        return rows

    def _learn_components(
        self, problem: Eigenproblem, spectrum: Spectrum, refinement: Any
    ) -> Spectrum:
        spectrum = self._learn_axes(problem, spectrum, refinement)
        left_out = min(self.n_samples_, problem.data.shape[1]) - self.n_components_
        rest = max(self.total_variance_ - self.explained_variance_.sum(), 0)
        self.noise_variance_ = float(rest / left_out) if left_out else 0.0
        if not self._rotates:
            return spectrum
        turn = self._rotate(spectrum.moments)
        return replace(spectrum, scores=None if spectrum.scores is None else spectrum.scores @ turn)

    def _rotate(self, moments: Moments) -> Array:
        """Rotate as xeofs's EOFRotator does. Returns the map from the old scores to the new."""
        axes, variances, scale = self.components_, self.explained_variance_, self._output_scale()
        # Components that hold only rounding error stay as they are.
        real = (variances > NEGLIGIBLE * variances.max()) & (scale > 0)
        spreads = np.sqrt(np.where(real, variances, 1))
        loadings = axes.T * (spreads * real)
        # Kaiser's normalisation would give a column of rounding errors the say of any other.
        takes_part = moments.varies & (np.sum(loadings**2, axis=1) > NEGLIGIBLE * moments.variance)
        rotation = self.checked().rotation
        matrix = rotation_matrix(loadings[takes_part], rotation, normalized=True)
        patterns = (matrix.T * spreads) @ axes
        lengths = np.linalg.norm(patterns, axis=1)
        rotated = np.where(real, lengths**2, variances)
        order, signed = np.argsort(-rotated, kind="stable"), canonical_signs(patterns) * lengths
        turn = (np.linalg.inv(matrix).T / spreads[:, None] * signed)[:, order]

        self.components_, self.score_weights_ = (patterns / signed[:, None])[order], axes.T @ turn
        self.unrotated_variance_, self.explained_variance_ = variances, rotated[order]
        self.explained_variance_ratio_ = rotated[order] / (self.total_variance_ or 1)
        self.singular_values_ = np.sqrt(rotated[order] * (moments.count - 1))
        if self.checked().whiten:
            self.whitening_scale_ = np.where(real, 1 / lengths, scale)[order]
        return turn

    def _learn_errors(self, rows: float) -> None:
        persistence = self.learned().get("autocorrelation", np.zeros(1))
        errors = north.sampling_errors(self.explained_variance_, rows, persistence)
        self.explained_variance_error_ = errors

    def why_not_updatable(self) -> str:
        if self.n_components == "auto":
            return '"n_components: auto" shuffles the rows themselves. Fit again with a count'
        if self.fitted and not hasattr(self, "scatter_"):
            return 'its moments were not saved. Fit again, and set "save_moments: true"'
        return ""

    def _saving_moments(self) -> Self:
        return self.unfitted(save_moments=True)

    def _mean_and_scatter(self, count: float) -> tuple[Array, Array]:
        return self.mean_, self.scatter_

    def _learn_merged(self, data: Dataset, seen: SeenRows) -> None:
        rows = seen.totals.rows
        wanted = self.checked().n_components or min(rows, data.shape[1])
        problem = self._problem_of(replace(data, moments=seen.moments), wanted)
        problem = replace(problem, earlier_rows=rows - data.shape[0])
        refusal = DataError(
            f"{data.name}: pca cannot be updated exactly, since whitening columns in such unlike "
            'units takes a pass over all the rows. Fit again with "standardize" first.'
        )
        spectrum = spectrum_of_moments(problem)
        self._learn_components(problem, spectrum, refusal if self.checked().whiten else None)
        self.scatter_, self.n_updates_ = seen.moments.scatter, getattr(self, "n_updates_", 0) + 1
        if hasattr(self, "autocorrelation_"):  # the old rows cannot be projected again
            ranks = np.arange(self.n_components_)
            self.autocorrelation_ = self.autocorrelation_.take(ranks, mode="clip")
        self._learn_errors(seen.totals.effective)

    def _remedy(self) -> str:
        return "Fit all the rows at once" if hasattr(self, "n_updates_") else super()._remedy()

    def _score_weights(self) -> Array:
        return self.learned().get("score_weights", self.components_.T)

    def _axis_variances(self) -> Array:
        return self.learned().get("unrotated_variance", self.explained_variance_)

    def settled_for(self, data: Dataset) -> Self:
        return self.unfitted(save_moments=False)

    def nested_parameter(self) -> str | None:
        return None if self._rotates else super().nested_parameter()

    def tables(self) -> dict[str, ModelTable]:
        tables = super().tables()
        if self.rotation == "promax":  # the shares of correlated scores do not add up
            del tables["variance"].values["cumulative_ratio"]
        return tables

    def figures(self) -> list[StepFigure]:
        figures = super().figures()
        if isinstance(scree := figures[0], Curve) and hasattr(self, "explained_variance_error_"):
            errors = self.explained_variance_error_ / (self.total_variance_ or 1)
            caption = "The band is one standard error, by North's rule."
            figures[0] = replace(scree, error=errors, caption=caption)
            if self.rotation == "promax":
                del figures[1]
        return figures

    def findings(self) -> list[str]:
        kept, *others = super().findings()
        if getattr(self, "n_supported_", 0):
            kept += ", counted by parallel analysis"
        if self._rotates:
            return [f"{kept}, rotated by {self.rotation}", *others]
        if hasattr(self, "explained_variance_error_"):
            names, errors = self._numbered(self.n_components_), self.explained_variance_error_
            others += north.describe_ties(names, self.explained_variance_, errors)
        return [kept, *others]

    def notices(self) -> list[str]:
        notices = super().notices()
        if getattr(self, "n_supported_", None) == 0:
            notices.append(
                "parallel analysis finds no component: the columns correlate no more than "
                "shuffled ones do. One is kept, and it may be only noise."
            )
        return notices


class SVD(LinearProjection):
    """Truncated singular value decomposition, without centring.

    Rows become x @ components.T. Components are in order of singular value; `explained_variance`
    is the variance of each output column, so it need not fall. Passes are as for `pca`.
    """

    name = "svd"
    centers = False

    n_components: CountOrFraction = 2
