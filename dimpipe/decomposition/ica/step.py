"""The `ica` step."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.base import ComponentStep
from dimpipe.decomposition.ica.picard import Contrast, excess_kurtosis
from dimpipe.decomposition.ica.starts import best_unmixing, unmixing_peak
from dimpipe.decomposition.principal_axes import LinearProjection
from dimpipe.engine.persist import persist, plan_persist
from dimpipe.engine.session import holding
from dimpipe.errors import DataError
from dimpipe.linalg.eigen import canonical_signs
from dimpipe.linalg.projection import project
from dimpipe.params import Count, Fraction, Seed, doc
from dimpipe.stats.moments import column_moments
from dimpipe.units import counted, first_few

# A kurtosis within this many standard errors of 0 may be a Gaussian's. The margin is wide because
# ICA seeks out the most extreme directions.
_GAUSSIAN_ERRORS = 4


class _Whitener(LinearProjection):
    """`pca` without its saved moments and sampling errors, which would cost passes."""

    name = "pca"


class ICA(ComponentStep):
    """Independent component analysis: unmix rows into sources that are not Gaussian.

    Rows become (x - mean) @ components.T, each source with a variance of 1. It takes the passes
    of `pca` and one more over the input; iterations read only the whitened rows, which are kept
    in memory or spilled. The objective is symmetric FastICA's, and the solver is Picard-O.
    """

    name = "ica"
    dimensions = {
        "components": ("component", "feature"),
        "mixing": ("feature", "component"),
        "whitening": ("principal_component", "feature"),
        "mean": ("feature",),
        "kurtosis": ("component",),
        "explained_variance_ratio": ("component",),
    }

    n_components: Annotated[
        Count | None, doc("How many sources to find. Empty finds as many as the data's rank.")
    ] = None
    fun: Annotated[Contrast, doc("The measure of how far a source is from Gaussian.")] = "logcosh"
    n_init: Annotated[
        Count, doc("Random starts; fewer once most agree. The best is run to the end.")
    ] = 3
    tol: Annotated[
        Fraction, doc("Stop when no turn of two sources changes that measure faster than this.")
    ] = 1e-5
    max_iter: Annotated[Count, doc("The most iterations from each start.")] = 500
    random_state: Seed = None

    def plan(self, data: Dataset) -> StepPlan:
        whitening = self._whitener(data).plan(data)
        with holding(data.meta(whitening.output.shape[1])):
            white = plan_persist(whitening.output)
            peak = max(whitening.access.peak, white.peak, unmixing_peak(white.rows))
        return replace(
            whitening,
            method=f"whitening by the {whitening.method}, then Picard-O",
            passes=whitening.passes + 1,
            access=replace(whitening.access, peak=peak),
            more_passes=f"and typically 20 to 200 over the whitened rows ({white.where})",
            model_bytes=3 * whitening.model_bytes,
        )

    def _whitener(self, data: Dataset) -> _Whitener:
        count = self._checked_count(data, min(data.shape[0] - 1, data.shape[1]))
        return _Whitener(count, whiten=True, random_state=self.checked().random_state)

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        parameters, pca = self.checked(), self._whitener(data)
        # The choices in the plan are those that this PCA made.
        white = _whitened(pca, data, replace(plan, input=data))
        units, total_variance = np.ones(data.shape[1]), pca.total_variance_
        if np.count_nonzero(pca.whitening_scale_) < (parameters.n_components or 0):
            # Rounding errors in large columns may have displaced a source that lies in small ones.
            variance = column_moments(data).variance
            units = np.sqrt(np.where(variance > 0, variance, 1))
            white = _whitened(pca, data.rescaled(None, units))
        real = self._real_components(data, pca)
        # The meta has the size of the input and the principal axes, which both stay in memory.
        with holding(data.meta(pca.n_components_)):
            white = persist(white.select_columns(real), label="whitening")
            found = best_unmixing(
                white,
                parameters.fun,
                parameters.n_init,
                parameters.tol,
                parameters.max_iter,
                parameters.random_state or 0,
            )
            kurtosis = excess_kurtosis(white, found.rotation)

        axes, spread = pca.components_[real], np.sqrt(pca.explained_variance_[real, None])
        patterns = found.rotation @ (axes * spread * units)
        variances = np.sum(patterns**2, axis=1)
        order = np.argsort(-variances, kind="stable")
        signs = canonical_signs(patterns[order])[:, None]
        self.whitening_, self.mean_ = axes / spread / units, pca.mean_ * units
        self.components_ = signs * found.rotation[order] @ self.whitening_
        self.mixing_, self.kurtosis_ = (signs * patterns[order]).T, kurtosis[order]
        self.explained_variance_ratio_ = variances[order] / total_variance
        self.n_components_, self.n_samples_ = len(real), data.shape[0]
        self.n_iter_, self.gradient_ = found.iterations, found.gradient
        self.converged_ = found.gradient < parameters.tol

    def _real_components(self, data: Dataset, pca: _Whitener) -> Array:
        """The principal components that hold more than rounding error, and so may be sources."""
        real = np.flatnonzero(pca.whitening_scale_)
        rank = len(real)
        if rank == 0:
            raise DataError(f"{data.name}: every column is constant, so ica has nothing to unmix.")
        if rank < (self.checked().n_components or 0):
            raise DataError(
                f"{data.name}: ica was asked for {pca.n_components_:,} components, but the rows "
                f"vary in only {counted(rank, 'direction')}. Lower n_components to {rank}, or "
                "leave it out."
            )
        return real

    def _transform(self, data: Dataset) -> Dataset:
        weights = np.ascontiguousarray(self.components_.T)
        return project(self._centered(data), weights, self._numbered(weights.shape[1]))

    def _patterns(self) -> Array:
        return self.mixing_.T

    def findings(self) -> list[str]:
        leading = first_few(self.kurtosis_, "{:.1f}")
        return [
            f"{counted(self.n_components_, 'source')} with "
            f"{self.explained_variance_ratio_.sum():.1%} of the variance, "
            f"after {counted(self.n_iter_, 'iteration')}",
            f"excess kurtosis {leading}",
        ]

    def notices(self) -> list[str]:
        notices = []
        if not self.converged_:
            notices.append(self._not_converged(self.n_iter_, "the gradient", self.gradient_))
        limit = _GAUSSIAN_ERRORS * np.sqrt(24 / self.n_samples_)
        if (gaussian := np.count_nonzero(np.abs(self.kurtosis_) < limit)) > 1:
            notices.append(
                f"{gaussian:,} sources have a kurtosis that {counted(self.n_samples_, 'row')} "
                "cannot tell from a Gaussian's, so they may still be mixed with each other."
            )
        return notices


def _whitened(pca: _Whitener, data: Dataset, plan: StepPlan | None = None) -> Dataset:
    rows = pca.fit_dataset(data, plan)
    return pca.transform_dataset(data) if rows is None else rows
