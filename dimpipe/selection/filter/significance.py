"""Tests whether a column's mean depends on the target, however the column is distributed.

The F distribution assumes Gaussian columns. A few large values that fall by chance in a rare class,
or on a target's own large values, give an F far out in its tail. So each small p-value is found
again from the column's deviance, which approximates a permutation test, and the larger is kept.

Under fractional weights, the test is that of fewer, equal rows which fix the means as precisely:
Kish's effective size of each class. One size for all would fail if weights differ between classes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import (
    are_whole,
    effective_size,
    effective_sizes,
    total_weight,
    weighted_variance,
)
from dimpipe.learners.uses_target import LabelledData
from dimpipe.selection.filter.criterion import Ranking
from dimpipe.selection.filter.higher_moments import HigherMoments, higher_moments
from dimpipe.selection.search.trials import best_first

DEFAULT_FDR = 0.05
# Keeps the F of a column that predicts the target perfectly finite.
_LEAST_UNEXPLAINED = 1e-15
# A column moves down the ranking only if the F distribution understates its p-value by more than
# this factor, so that Gaussian columns stay in the order of their scores.
_LEEWAY = 5
# Keeps the two weights of a class apart, if all its rows weigh the same.
_LEAST_EXCESS = 1e-9


@dataclass(frozen=True, eq=False)
class _WeightedClasses:
    """Tests class means under fractional weights against shuffles that leave the weights in place.

    Effective sizes do not suffice for skewed columns: one outlier on a heavy row moves its class's
    mean as far as several would on equal rows.
    """

    totals: Array
    factors: Array
    """Two weights for each class, over its mean one. They keep its largest weight and their
    variance, and of all such weights have the heaviest tail.
    """
    rows: Array
    """The number of rows with each of the two."""

    @classmethod
    def of(cls, y: Array, weights: Array) -> Self:
        rows, totals = np.bincount(y), np.bincount(y, weights)
        gaps = weights * (rows / totals)[y] - 1
        variance, excess = np.bincount(y, gaps**2) / rows, np.full(len(rows), _LEAST_EXCESS)
        np.maximum.at(excess, y, gaps)
        heavy = rows * variance / (variance + excess**2)
        factors = np.column_stack([1 - variance / excess, 1 + excess])
        return cls(totals, factors, np.column_stack([rows - heavy, heavy]))

    def pvalues(self, columns: HigherMoments, chosen: Array) -> Array:
        from scipy.special import chdtrc

        from dimpipe.selection.filter.deviance import of_weighted_classes

        plain = columns.unweighted
        assert plain is not None
        means = columns.products[:, chosen] / self.totals[:, None] * columns.std[chosen]
        means = (means + (columns.mean - plain.mean)[chosen]) / plain.std[chosen]
        # Yates's correction: half a step of the class's heaviest row.
        halves = np.outer(self.factors[:, 1] / self.rows.sum(axis=1), _continuity_steps(plain)) / 2
        means -= np.clip(means, -halves[:, chosen], halves[:, chosen])
        summaries = plain.standardized.T[chosen]
        deviances = of_weighted_classes(summaries, means.T.copy(), self.factors, self.rows)
        return chdtrc(len(self.totals) - 1, deviances)


@dataclass(frozen=True, eq=False)
class Association:
    """How strongly each column is associated with the target, from one pass."""

    columns: HigherMoments
    r_squared: Array
    """The share of each column's variance that the classes, or a line in the target, explain."""
    tested: Array
    """That share among the effective rows, which the remaining fields describe too."""
    products: Array
    n_rows: float
    class_counts: Array | None = None
    numeric_target: HigherMoments | None = None
    weighted_classes: _WeightedClasses | None = None

    @classmethod
    def of(cls, labelled: LabelledData) -> Self:
        return cls._of_classes(labelled) if labelled.n_classes else cls._of_numbers(labelled)

    @classmethod
    def _of_classes(cls, labelled: LabelledData) -> Self:
        y, weights, n_classes = labelled.y, labelled.weights, labelled.n_classes
        fractional = not are_whole(weights)
        columns = higher_moments(labelled.dataset, y, n_classes, unweighted_too=fractional)
        counts, sums = np.bincount(y, weights, n_classes).astype(float), columns.products
        r_squared = tested = _share_between(sums, counts)
        classes = None
        if weights is not None and fractional:
            classes = _WeightedClasses.of(y, weights)
            means, counts = sums / counts[:, None], effective_sizes(y, weights, n_classes)
            means -= counts @ means / counts.sum()
            sums = np.multiply(means, counts[:, None], out=means)
            tested = _share_between(sums, counts)
        return cls(columns, r_squared, tested, sums, counts.sum(), counts, None, classes)

    @classmethod
    def _of_numbers(cls, labelled: LabelledData) -> Self:
        y, weights = labelled.y, labelled.weights
        y = (y - np.average(y, weights=weights)) / np.ptp(y)  # so that its squares cannot overflow
        y /= np.sqrt(weighted_variance(y, weights))
        columns, total = higher_moments(labelled.dataset, y, 0), total_weight(weights, len(y))
        correlations, n_rows = columns.products / total, effective_size(weights, len(y))
        if weights is not None and not are_whole(weights):
            # The rows are worth fewer still if the heavy ones have extreme targets.
            n_rows = min(n_rows, total**2 / np.sum((weights * y) ** 2))
        r_squared, target = np.minimum(correlations[0] ** 2, 1), HigherMoments.of_vector(y, weights)
        return cls(columns, r_squared, r_squared, correlations * n_rows, n_rows, None, target)

    def f_statistics(self, r_squared: Array) -> Array:
        model, residual = self._degrees_of_freedom
        return r_squared / np.maximum(1 - r_squared, _LEAST_UNEXPLAINED) * residual / model

    def pvalues(self, fdr: float = DEFAULT_FDR) -> Array:
        """Each column's p-value, which is never below that of the F distribution."""
        pvalues = self._f_pvalues(self.tested)
        # The other columns cannot pass, and correcting them would only raise their p-values.
        small = np.flatnonzero(pvalues <= max(fdr, DEFAULT_FDR))
        corrected = self._f_pvalues(self._gaussian_r_squared(small))
        if self.weighted_classes is not None:
            corrected = np.maximum(corrected, self.weighted_classes.pvalues(self.columns, small))
        pvalues[small] = np.maximum(corrected, pvalues[small])
        return pvalues

    def ranking(self, scores: Array, fdr: float = DEFAULT_FDR) -> Ranking:
        """Rank the significant columns first, by these scores, and then the rest by p-value."""
        pvalues = self.pvalues(fdr)
        lenient = np.maximum(self._f_pvalues(self.tested), pvalues / _LEEWAY)
        significant = benjamini_hochberg(pvalues) <= fdr
        return Ranking(scores, pvalues, best_first(np.where(significant, scores, -lenient)))

    @property
    def _degrees_of_freedom(self) -> tuple[int, float]:
        model = 1 if self.class_counts is None else len(self.class_counts) - 1
        return model, max(self.n_rows - model - 1, 1)

    def _f_pvalues(self, r_squared: Array) -> Array:
        from scipy.special import fdtrc

        return fdtrc(*self._degrees_of_freedom, self.f_statistics(r_squared))

    def _gaussian_r_squared(self, chosen: Array) -> Array:
        """The R^2 that is as unlikely for a Gaussian column as each chosen column's is for it."""
        from dimpipe.selection.filter import deviance

        summaries, products = self.columns.standardized.T[chosen], self.products.T[chosen]
        steps, target = _continuity_steps(self.columns)[chosen], self.numeric_target
        if target is None:
            deviances = deviance.of_classes(summaries, steps, products, self.class_counts)
        else:
            correction = steps * _continuity_steps(target) / 2
            sizes = np.maximum(np.abs(products[:, 0]) - correction, 0)
            correlations = np.sign(products[:, 0]) * sizes / self.n_rows
            rates = deviance.correlation_rates(summaries, target.standardized.ravel(), correlations)
            deviances = 2 * self.n_rows * rates
        # The deviance assumes draws with replacement, but a permutation fixes the variance too.
        # `free` says how much the variance of draws can vary once their mean is known. It is 1 for
        # a Gaussian column, where R^2 = deviance / n, and 0 for a binary one, where
        # R^2 = 1 - exp(-deviance / n). The last two lines interpolate between those.
        skewness, kurtosis = summaries[:, 2], summaries[:, 3]
        free = np.clip((kurtosis - skewness**2 - 1) / 2, 1e-6, 1)
        share = np.minimum(free * deviances / self.n_rows, 1 - _LEAST_UNEXPLAINED)
        return -np.expm1(np.log1p(-share) / free)


def _share_between(sums: Array, counts: Array) -> Array:
    """The variance between classes of standardized columns, from their sums in each class."""
    return np.minimum(np.einsum("k,kj,kj->j", 1 / counts, sums, sums) / counts.sum(), 1)


def _continuity_steps(columns: HigherMoments) -> Array:
    """The step between discrete values, for continuity corrections.

    A continuous tail has gaps of up to one standard deviation too, so those count as 0.
    """
    return np.clip(2 * (columns.end_gap - 1), 0, columns.end_gap)


def benjamini_hochberg(pvalues: Array) -> Array:
    """The q-values. SciPy has this too, but `scipy.stats` is slow to import."""
    order = np.argsort(pvalues)[::-1]
    ranks = np.arange(len(order), 0, -1)
    qvalues = np.empty(len(pvalues))
    qvalues[order] = np.minimum.accumulate(pvalues[order] * len(order) / ranks)
    return qvalues
