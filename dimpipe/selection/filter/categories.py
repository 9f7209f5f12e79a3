"""A categorical column against the target: one joint test of its levels, and a number for each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.selection.filter.higher_moments import HigherMoments

_NEARLY_ONE = 1 - 1e-15


@dataclass(frozen=True, eq=False)
class Levels:
    """The target in each level of a category that has any rows."""

    features: Array
    """The levels' indicators."""
    shares: Array
    counts: Array
    sums: Array
    """Classes x levels: their rows, less those expected. Or a standardized target's sums."""
    class_shares: Array
    """A single 1 for a numeric target."""

    @classmethod
    def of(
        cls, columns: HigherMoments, products: Array, indicators: slice, class_counts: Array
    ) -> Self:
        """From the standardized indicators, so it does not matter how they were scaled."""
        features = indicators.start + np.flatnonzero(columns.std[indicators] > 0)
        # An indicator of share p has a skewness of (1 - 2 p) / sqrt(p (1 - p)).
        skewness, n_rows = columns.standardized[2, features], class_counts.sum()
        shares = (1 - skewness / np.hypot(skewness, 2)) / 2
        sums = products[:, features] * np.sqrt(shares * (1 - shares))
        return cls(features, shares, n_rows * shares, sums, class_counts / n_rows)

    @property
    def _expected(self) -> Array:
        return np.outer(self.class_shares, self.counts)

    @property
    def statistic(self) -> float:
        """Pearson's chi-square, or the standardized target's sum of squares between levels."""
        return float(np.sum(self.sums**2 / self._expected))

    @property
    def table(self) -> Array:
        """The contingency table, as classes x levels."""
        return np.rint(self._expected + self.sums).clip(0).astype(np.int64)

    def optimal_scores(self) -> Array:
        """The numbers for the levels that follow the target best, as Fisher defined them.

        They are its means; for classes, the first axis of a correspondence analysis.
        """
        axis = np.linalg.svd(self.sums / np.sqrt(self._expected), full_matrices=False)[2][0]
        return axis * np.sign(axis[np.abs(axis).argmax()]) / np.sqrt(self.counts)


def equivalent_r_squared(r_squared: float, degrees: Array, wanted: Array) -> float:
    """The R^2 that is about as unlikely with the `wanted` degrees of freedom as this with its own.

    Degrees are the model's and the residual's. P-values would underflow, so it is the exponents of
    the beta distributions' tails that are matched.
    """

    def exponent(share: Array | float, degrees: Array) -> Array:
        (model, residual), mean = degrees, degrees[0] / degrees.sum()
        return -model * np.log(share / mean) - residual * np.log((1 - share) / (1 - mean))

    mean, wanted_mean = degrees[0] / degrees.sum(), wanted[0] / wanted.sum()
    if r_squared <= mean:
        return r_squared / mean * wanted_mean
    goal, low, high = exponent(min(r_squared, _NEARLY_ONE), degrees), wanted_mean, _NEARLY_ONE
    for _ in range(50):  # bisection, since `scipy.optimize` is slow to import
        middle = (low + high) / 2
        low, high = (middle, high) if exponent(middle, wanted) < goal else (low, middle)
    return low
