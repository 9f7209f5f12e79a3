"""Distances between classes, from their moments: the mean over pairs, weighted by their sizes."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Annotated

import numpy as np

from dimpipe.algorithms.grouped import Grouping, GroupMoments, Stack
from dimpipe.algorithms.table import Subset
from dimpipe.core.layout import Access
from dimpipe.declare import Fraction, doc
from dimpipe.learners.least_squares import FAMILY_SIZE, SPARE_COLUMNS, algebra_bytes
from dimpipe.learners.problem import families
from dimpipe.learners.solving import submatrices
from dimpipe.numerics.arrays import Array
from dimpipe.selection.filters.criterion import Evidence, Filter, Ranking
from dimpipe.selection.filters.dependence import by_class, class_moments
from dimpipe.selection.trials import Criterion

# This share of a column's variance is added within each class, so that a column which is constant
# in one, or repeats another, gives a large distance and not an infinite one.
_FLOOR = 1e-9
_BATCH_CELLS = 2**19


class _Distance(Filter):
    only = "classification"
    joint = True

    def between(self, gaps: Array, first: Array, second: Array, pooled: Array) -> Array:
        """For each subset, from the gap between two classes' means and their covariances."""
        raise NotImplementedError

    def _grouping(self, evidence: Evidence, size: int) -> Grouping:
        working = algebra_bytes(evidence.n_classes, size, evidence.data.shape[1])
        return by_class(evidence, diagonal=size == 1, working=working)

    def plan(self, evidence: Evidence, size: int) -> Access:
        return self._grouping(evidence, size).plan()[0]

    def ranking(self, evidence: Evidence) -> Ranking:
        classes, overall = class_moments(evidence)
        floor = _floors(overall)[:, None, None]
        alone = Stack(classes.counts, classes.means[..., None], classes.scatter[..., None, None])
        return Ranking(self._mean_over_pairs(alone, floor))

    def criterion(self, evidence: Evidence) -> Criterion:
        return partial(self._score, self._grouping(evidence, 2).moments())

    def _score(self, moments: GroupMoments, subsets: Sequence[Subset]) -> Array:
        scores = np.empty((len(subsets), 1))
        cells = len(moments.counts) * max(map(len, subsets)) ** 2
        most = int(np.clip(_BATCH_CELLS // cells, 1, FAMILY_SIZE))
        for family in families(subsets, most, SPARE_COLUMNS):
            classes, members = moments.of_columns(family.columns), family.members
            floors = _floors(classes.pooled(np.ones((1, len(classes.counts)), bool)))
            each = Stack(
                classes.counts, classes.means[:, members], submatrices(classes.scatter, members)
            )
            scores[family.places, 0] = self._mean_over_pairs(
                each, submatrices(np.diag(floors), members)
            )
        return scores

    def _mean_over_pairs(self, classes: Stack, floor: Array) -> Array:
        counts = classes.counts
        covariances = classes.scatter / np.maximum(counts - 1, 1)[:, None, None, None] + floor
        pooled = classes.scatter.sum(axis=0) / max(counts.sum() - len(counts), 1) + floor
        total = np.zeros(len(pooled))
        for one, other in combinations(range(len(counts)), 2):
            gaps = classes.means[one] - classes.means[other]
            distances = self.between(gaps, covariances[one], covariances[other], pooled)
            total += counts[one] * counts[other] * distances
        return total / ((counts.sum() ** 2 - counts @ counts) / 2)


def _floors(overall: Stack) -> Array:
    return np.where(overall.varies, _FLOOR * overall.squares / overall.counts, 1)[0]


def _quadratic(gaps: Array, covariances: Array) -> Array:
    return (gaps * np.linalg.solve(covariances, gaps[..., None])[..., 0]).sum(axis=1)


def _chernoff(weight: float, gaps: Array, first: Array, second: Array) -> Array:
    mixed = (1 - weight) * first + weight * second
    logs = [np.linalg.slogdet(matrices)[1] for matrices in (mixed, first, second)]
    spread = logs[0] - (1 - weight) * logs[1] - weight * logs[2]
    return (weight * (1 - weight) * _quadratic(gaps, mixed) + spread) / 2


class Euclidean(_Distance, title="euclidean"):
    """The distance between class means."""

    def between(self, gaps: Array, first: Array, second: Array, pooled: Array) -> Array:
        return np.linalg.norm(gaps, axis=1)


class Mahalanobis(_Distance, title="mahalanobis"):
    """The distance between class means, in units of the covariance within classes."""

    def between(self, gaps: Array, first: Array, second: Array, pooled: Array) -> Array:
        return np.sqrt(np.maximum(_quadratic(gaps, pooled), 0))


class Bhattacharyya(_Distance, title="bhattacharyya"):
    """The distance between Gaussian classes, which counts differences of covariance too."""

    def between(self, gaps: Array, first: Array, second: Array, pooled: Array) -> Array:
        return _chernoff(0.5, gaps, first, second)


class Chernoff(_Distance, title="chernoff"):
    """Minus the log of the integral of p^s q^(1-s), for Gaussian classes p and q, in order."""

    s: Annotated[Fraction, doc("The exponent. A half gives the Bhattacharyya distance.")] = 0.5

    def between(self, gaps: Array, first: Array, second: Array, pooled: Array) -> Array:
        return _chernoff(self.s, gaps, first, second)
