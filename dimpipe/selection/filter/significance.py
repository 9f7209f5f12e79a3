"""Tests whether a column's mean depends on the target, however the column is distributed.

The F distribution assumes Gaussian columns. A few large values that fall by chance in a rare class,
or on a target's own large values, give an F far out in its tail. So each small p-value is found
again from the column's deviance, which approximates a permutation test, and the larger is kept.

A category gets one test of all its levels, with their degrees of freedom. Against numbers, that is
the same test with the roles exchanged. Against classes, its deviance is the G statistic.

Under fractional weights, the test is that of fewer, equal rows which fix the means as precisely:
Kish's effective size of each class. One size for all would fail if weights differ between classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.learners.uses_target import LabelledData
from dimpipe.selection.filter.categories import Levels, equivalent_r_squared
from dimpipe.selection.filter.criterion import Ranking
from dimpipe.selection.filter.higher_moments import HigherMoments, higher_moments
from dimpipe.selection.filter.markers import LEAST_UNEXPLAINED
from dimpipe.selection.search.trials import best_first
from dimpipe.selection.variables import Variables
from dimpipe.stats.class_sums import ClassSums
from dimpipe.storage.labels import mapped_labels, sum_bands

DEFAULT_FDR = 0.05
# A column moves down the ranking only if the F distribution understates its p-value by more than
# this factor, so that Gaussian columns stay in the order of their scores.
_LEEWAY = 5
# The chance that any category of noise has its levels scored by the target.
_FALSE_SCORING = 0.01
# Keeps the two weights of a class apart, if all its rows weigh the same.
_LEAST_EXCESS = 1e-9
_ONE_COLUMN = Variables(np.arange(2))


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
    def of(cls, classes: ClassSums) -> Self:
        rows, totals = classes.rows, classes.totals
        variance = np.maximum(classes.squares * rows / totals**2 - 1, 0)
        excess = np.maximum(classes.largest * rows / totals - 1, _LEAST_EXCESS)
        heavy = rows * variance / (variance + excess**2)
        factors = np.column_stack([1 - variance / excess, 1 + excess])
        return cls(totals, factors, np.column_stack([rows - heavy, heavy]))

    def deviances(self, columns: HigherMoments, chosen: Array) -> Array:
        from dimpipe.selection.filter.deviance import of_weighted_classes

        plain = columns.unweighted
        assert plain is not None
        means = columns.products[:, chosen] / self.totals[:, None] * columns.std[chosen]
        means = (means + (columns.mean - plain.mean)[chosen]) / plain.std[chosen]
        # Yates's correction: half a step of the class's heaviest row.
        halves = np.outer(self.factors[:, 1] / self.rows.sum(axis=1), _continuity_steps(plain)) / 2
        means -= np.clip(means, -halves[:, chosen], halves[:, chosen])
        summaries = plain.standardized.T[chosen]
        return of_weighted_classes(summaries, means.T.copy(), self.factors, self.rows)


@dataclass(frozen=True, eq=False)
class Association:
    """How strongly each column is associated with the target, from one pass.

    `columns` and `products` are of features, and all else of variables.
    """

    columns: HigherMoments
    r_squared: Array
    """The share of each column's variance that the classes, or a line in the target, explain.
    For a category, the share of the target's that its levels explain, or Cramer's V^2."""
    tested: Array
    """That share among the effective rows, which the remaining fields describe too."""
    products: Array
    n_rows: float
    totals: Array
    """The weight of each class, or of all rows, as a column; with gaps, one for each feature."""
    class_counts: Array | None = None
    weighted_classes: _WeightedClasses | None = None
    numeric_target: HigherMoments | None = None
    variables: Variables = _ONE_COLUMN
    categories: dict[int, Levels] = field(default_factory=dict)
    """Those that vary, by their numbers among the variables."""

    @classmethod
    def of(cls, labelled: LabelledData) -> Self:
        data, y, weights = labelled.dataset, labelled.y, labelled.weights
        sizes, variables = ClassSums.of(y, weights, labelled.n_classes), Variables.of(data)
        if labelled.n_classes:
            columns = higher_moments(data, y, labelled.n_classes, unweighted_too=not sizes.whole)
            return cls.of_classes(columns, sizes)._by_variable(variables)
        target = HigherMoments.of_vector(y, weights)
        y = mapped_labels(partial(_standardized, target.mean[0], target.std[0] or np.inf), y)
        total, n_rows = sizes.totals[0], sizes.effective_size
        if not sizes.whole:
            # The rows are worth fewer still if the heavy ones have extreme targets.
            n_rows = min(n_rows, total**2 / sum_bands(_squared_products, y, weights))
        of_features = cls.of_numbers(higher_moments(data, y, 0), target, total, n_rows)
        return of_features._by_variable(variables)

    def _by_variable(self, variables: Variables) -> Self:
        """With the indicators of each category taken together."""
        first, categories = variables.first, {}
        r_squared, tested = self.r_squared[first], self.tested[first]
        counts = np.array([self.n_rows]) if self.class_counts is None else self.class_counts
        for variable, indicators in variables.categories():
            levels = Levels.of(self.columns, self.products, indicators, counts)
            if axes := min(max(len(levels.counts) - 1, 0), self._target_degrees):
                categories[variable] = levels
                share = min(levels.statistic / self.n_rows / axes, 1)
                r_squared[variable] = tested[variable] = share
        return replace(
            self, r_squared=r_squared, tested=tested, variables=variables, categories=categories
        )

    @classmethod
    def of_classes(cls, columns: HigherMoments, sizes: ClassSums) -> Self:
        counts, sums = sizes.totals, columns.products
        r_squared = tested = _share_between(sums, counts)
        classes = None
        if not sizes.whole:
            classes = _WeightedClasses.of(sizes)
            means, counts = sums / counts[:, None], sizes.effective_sizes
            means -= counts @ means / counts.sum()
            sums = np.multiply(means, counts[:, None], out=means)
            tested = _share_between(sums, counts)
        totals = sizes.totals[:, None]
        return cls(columns, r_squared, tested, sums, counts.sum(), totals, counts, classes)

    @classmethod
    def of_numbers(
        cls, columns: HigherMoments, target: HigherMoments, total: float, n_rows: float
    ) -> Self:
        """`total` is the rows' weight, and `n_rows` their effective number."""
        correlations, totals = columns.products / total, np.array([[total]])
        r_squared, products = np.minimum(correlations[0] ** 2, 1), correlations * n_rows
        return cls(columns, r_squared, r_squared, products, n_rows, totals, numeric_target=target)

    @property
    def rows_tested(self) -> Array:
        """Each variable's number of effective rows."""
        return np.full(len(self.variables), self.n_rows)

    def f_statistics(self) -> Array:
        return _f_statistics(self.tested, self._degrees)

    def numeric_f(self, r_squared: Array) -> Array:
        """The F of a numeric column with this R^2."""
        return _f_statistics(r_squared, self._degrees_with(2))

    def pvalues(self, fdr: float = DEFAULT_FDR) -> Array:
        """Each column's p-value, which is never below that of the F distribution."""
        return self._test(fdr)[1]

    def ranking(
        self, scores: Array, as_score: Callable[[Array], Array], fdr: float = DEFAULT_FDR
    ) -> Ranking:
        """Rank the significant columns first, by these scores, and then the rest by p-value.

        Scores with unlike degrees of freedom cannot be compared. So a category takes the place of
        a numeric column that is as significant, whose score `as_score` finds from its R^2.
        """
        corrected, pvalues = self._test(fdr)
        lenient = np.maximum(f_pvalues(self.tested, self._degrees), pvalues / _LEEWAY)
        significant, places = benjamini_hochberg(pvalues) <= fdr, scores.copy()
        for variable in self.categories:
            degrees = self._degrees[:, variable], self._degrees_with(2)
            places[variable] = as_score(
                np.array(equivalent_r_squared(corrected[variable], *degrees))
            )
            lenient[variable] = pvalues[variable]
        return Ranking(scores, pvalues, best_first(np.where(significant, places, -lenient)))

    def level_scores(self) -> Array:
        """For each indicator, a number to stand for its level in a single column.

        They follow the target only if the category is significant, or noise would be fitted. The
        column is as spread as a combination of the indicators with weights of unit length.
        """
        codes, pvalues = np.zeros(len(self.columns.std)), self.pvalues()
        for variable, levels in self.categories.items():
            shares, scores = levels.shares, np.arange(len(levels.shares), dtype=float)
            if pvalues[variable] <= _FALSE_SCORING / len(self.categories):
                scores = levels.optimal_scores()
            scores -= shares @ scores
            heights = self.columns.std[levels.features] / np.sqrt(shares * (1 - shares))
            codes[levels.features] = scores / np.linalg.norm(scores / heights)
        return codes

    @property
    def _target_degrees(self) -> int:
        return 1 if self.class_counts is None else len(self.class_counts) - 1

    def _degrees_with(self, n_levels: Array | int) -> Array:
        """The model's and the residual's degrees of freedom, as for Pillai's trace.

        A numeric column counts as two levels.
        """
        own, target = n_levels - 1, self._target_degrees
        residual = np.maximum(self.n_rows - 1 - np.maximum(own, target), 1)
        return np.array([own * target, np.minimum(own, target) * residual])

    @cached_property
    def _degrees(self) -> Array:
        n_levels = np.full(len(self.variables), 2)
        n_levels[list(self.categories)] = [len(one.counts) for one in self.categories.values()]
        return self._degrees_with(n_levels)

    def _test(self, fdr: float) -> tuple[Array, Array]:
        """Each R^2, lowered to one that is as unlikely for Gaussian values, and its p-value."""
        corrected, pvalues = self.tested.copy(), f_pvalues(self.tested, self._degrees)
        # The other columns cannot pass, and correcting them would only raise their p-values.
        small = pvalues <= max(fdr, DEFAULT_FDR)
        numeric = np.flatnonzero(small & (self.variables.sizes == 1))
        corrected[numeric] = self._corrected_numbers(self.variables.first[numeric])
        for variable, levels in self.categories.items():
            if small[variable]:
                corrected[variable] = self._corrected_category(levels, self._degrees[:, variable])
        np.minimum(corrected, self.tested, out=corrected)
        pvalues[small] = f_pvalues(corrected[small], self._degrees[:, small])
        if self.weighted_classes is not None:
            pvalues[small] = np.maximum(pvalues[small], self._weighted_pvalues(small))
        return corrected, pvalues

    def _weighted_pvalues(self, chosen: Array) -> Array:
        from scipy.special import chdtrc

        assert self.weighted_classes is not None
        features = np.flatnonzero(self.variables.repeat(chosen) & (self.columns.std > 0))
        deviances = np.zeros(len(self.columns.std))
        deviances[features] = self.weighted_classes.deviances(self.columns, features)
        # So weighted, the indicators' statistics add up to that of the whole table.
        for levels in self.categories.values():
            deviances[levels.features] *= 1 - levels.shares
        return chdtrc(self._degrees[0], self.variables.sum(deviances))[chosen]

    def _corrected_numbers(self, chosen: Array) -> Array:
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
        return self._gaussian_r_squared(deviances, summaries)

    def _corrected_category(self, levels: Levels, degrees: Array) -> float:
        from dimpipe.selection.filter import deviance

        if (target := self.numeric_target) is not None:
            summary, step = target.standardized.T.copy(), _continuity_steps(target)
            deviances = deviance.of_classes(summary, step, levels.sums.copy(), levels.counts)
            return self._gaussian_r_squared(deviances, summary)[0]
        [own_degrees], [statistic] = g_statistics(levels.table[:, None].copy())
        # With few rows to a cell, G has more degrees of freedom than the table.
        statistic = degrees[0] + (statistic - own_degrees) * np.sqrt(degrees[0] / own_degrees)
        return -np.expm1(-statistic / degrees.sum())

    def _gaussian_r_squared(self, deviances: Array, summaries: Array) -> Array:
        # The deviance assumes draws with replacement, but a permutation fixes the variance too.
        # `free` says how much the variance of draws can vary once their mean is known. It is 1 for
        # a Gaussian column, where R^2 = deviance / n, and 0 for a binary one, where
        # R^2 = 1 - exp(-deviance / n). The last two lines interpolate between those.
        skewness, kurtosis = summaries[:, 2], summaries[:, 3]
        free = np.clip((kurtosis - skewness**2 - 1) / 2, 1e-6, 1)
        share = np.minimum(free * deviances / self.n_rows, 1 - LEAST_UNEXPLAINED)
        return -np.expm1(np.log1p(-share) / free)


def _standardized(mean: float, std: float, y: Array) -> Array:
    return (y - mean) / std


def _squared_products(y: Array, weights: Array) -> float:
    return float(np.sum((weights * y) ** 2))


def _f_statistics(r_squared: Array, degrees: Array) -> Array:
    model, residual = degrees
    return r_squared / np.maximum(1 - r_squared, LEAST_UNEXPLAINED) * residual / model


def f_pvalues(r_squared: Array, degrees: Array) -> Array:
    from scipy.special import fdtrc

    return fdtrc(*degrees, _f_statistics(r_squared, degrees))


def g_statistics(counts: Array) -> tuple[Array, Array]:
    """For labels x columns x bins: degrees of freedom, and G, centred on its exact mean."""
    from dimpipe.selection.filter.binning_loops import information_and_expected

    statistic, mean = 2 * counts[:, 0].sum() * np.array(information_and_expected(counts))
    degrees = (counts.any(axis=0).sum(axis=1) - 1) * (len(counts) - 1)
    # Small counts can raise the statistic's mean, and its variance with it.
    degrees = np.maximum(np.maximum(degrees, 1), mean)
    return degrees, degrees + np.maximum(statistic - mean, 0)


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
