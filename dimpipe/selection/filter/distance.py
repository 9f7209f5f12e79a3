"""Distances between classes, from their moments: the mean over pairs, weighted by their sizes.

Many subsets are scored at once, so the classes' means are classes x subsets x columns, and their
scatter matrices have one more axis of columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np

from dimpipe.arrays.core import Array, diagonal_of
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.weights import divisor
from dimpipe.engine.access import Access, highest
from dimpipe.learners.linear.least_squares import FAMILY_SIZE, SPARE_COLUMNS, algebra_bytes
from dimpipe.learners.linear.solving import submatrices
from dimpipe.learners.problem import subset_families
from dimpipe.learners.uses_target import LabelledData
from dimpipe.params import Fraction, doc
from dimpipe.selection.filter.criterion import Filter, Ranking
from dimpipe.selection.filter.higher_moments import higher_moments, plan_higher_moments
from dimpipe.selection.search.trials import Criterion
from dimpipe.stats.class_sums import ClassSums
from dimpipe.stats.columns import Subset
from dimpipe.stats.grouped import Grouping, GroupMoments

# This share of a column's variance is added within each class, so that a column which is constant
# in one, or repeats another, gives a large distance and not an infinite one.
_VAR_SMOOTHING = 1e-9
_BATCH_CELLS = 2**19
# In shrinking a class's variance, the pooled one weighs as much as this many Gaussian rows.
_PRIOR_ROWS = 10


@dataclass(frozen=True, eq=False)
class _Shrinkage:
    """How far each class's own covariance is to be trusted."""

    own: Array
    """Classes x columns: the weight of a class's own variance against the pooled one."""
    sizes: Array
    """Each class's effective number of rows."""


class _Distance(Filter):
    only = "classification"
    takes_weights = True
    scores_subsets = True
    own_covariances: ClassVar[bool] = False
    """Whether it uses each class's covariance. Shrinking those takes a pass for the kurtosis."""

    def distances(self, classes: Moments, smoothing: Array) -> Iterator[Array]:
        """For each class, later classes x subsets. `smoothing` is added to each covariance."""
        raise NotImplementedError

    def needs_numbers(self, labelled: LabelledData) -> bool:
        return True

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        shrinkage, classes = self._shrinkage(labelled), self._grouping(labelled, 1).full_moments()
        alone = Moments(classes.count, classes.mean[..., None], classes.scatter[..., None, None])
        if shrinkage is not None:
            alone = _shrunk(alone, shrinkage.own[..., None], shrinkage.sizes)
        return Ranking(self._mean_over_pairs(alone, _smoothing(classes)[:, None, None]))

    def subset_scorer(self, labelled: LabelledData, seed: int, auto_size: bool) -> Criterion:
        shrinkage = self._shrinkage(labelled)
        return partial(self._score, shrinkage, self._grouping(labelled, 2).moments())

    def _score(
        self, shrinkage: _Shrinkage | None, moments: GroupMoments, subsets: Sequence[Subset]
    ) -> Array:
        scores = np.empty((len(subsets), 1))
        cells = len(moments.count) * max(map(len, subsets)) ** 2
        most = int(np.clip(_BATCH_CELLS // cells, 1, FAMILY_SIZE))
        for group in subset_families(subsets, most, SPARE_COLUMNS):
            classes, members = moments.select(group.columns), group.members
            scatter = submatrices(classes.scatter, members)
            by_subset = Moments(classes.count, classes.mean[:, members], scatter)
            if shrinkage is not None:
                own = shrinkage.own[:, group.columns[members]]
                by_subset = _shrunk(by_subset, own, shrinkage.sizes)
            smoothing = submatrices(np.diag(_smoothing(classes)), members)
            scores[group.places, 0] = self._mean_over_pairs(by_subset, smoothing)
        return scores

    def _mean_over_pairs(self, classes: Moments, smoothing: Array) -> Array:
        counts = classes.count
        total = np.zeros(len(smoothing))
        for one, distances in enumerate(self.distances(classes, smoothing)):
            total += counts[one] * counts[one + 1 :] @ distances
        return total / ((counts.sum() ** 2 - counts @ counts) / 2)

    def _shrinkage(self, labelled: LabelledData) -> _Shrinkage | None:
        if not self.own_covariances:
            return None
        # A variance from n rows is as precise as one from 2 n / (kurtosis - 1) Gaussian rows.
        # In a nearly empty column that is about twice the number of values that are not zero.
        kurtosis = higher_moments(labelled.dataset, labelled.y, labelled.n_classes).kurtosis
        sizes = ClassSums.of(labelled.y, labelled.weights, labelled.n_classes).effective_sizes
        rows = np.outer(np.maximum(sizes - 1, 0), 2 / (np.maximum(kurtosis, 3) - 1))
        return _Shrinkage(rows / (rows + _PRIOR_ROWS), sizes)

    def _grouping(self, labelled: LabelledData, size: int) -> Grouping:
        """The moments by class that subsets of this size need."""
        n_classes, width = labelled.n_classes, labelled.rows.shape[1]
        by_class = Grouping(labelled.rows, labelled.y, n_classes)
        if size == 1:
            return replace(by_class, diagonal=True, working=96 * n_classes * width)
        pool = 1 if self.own_covariances else n_classes
        working = algebra_bytes(n_classes // pool, size, width) + 64 * _BATCH_CELLS
        return replace(by_class, working=working, pool=pool)

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        moments = self._grouping(labelled, size).plan()
        if not self.own_covariances:
            return moments
        return highest([moments, plan_higher_moments(labelled)])

    def held_bytes(self, labelled: LabelledData) -> int:
        return 8 * labelled.n_classes * labelled.rows.shape[1] if self.own_covariances else 0

    def uses_numba(self, labelled: LabelledData, auto_size: bool) -> bool:
        return self.own_covariances


class Euclidean(_Distance, title="euclidean"):
    """The distance between class means."""

    def distances(self, classes: Moments, smoothing: Array) -> Iterator[Array]:
        return _euclidean(classes.mean)


class Mahalanobis(_Distance, title="mahalanobis"):
    """The distance between class means, in units of the covariance within classes."""

    def distances(self, classes: Moments, smoothing: Array) -> Iterator[Array]:
        covariance = _pooled_covariance(classes) + smoothing
        means, _ = _whitened(covariance, classes.mean - classes.mean[0])
        return _euclidean(means)


class Bhattacharyya(_Distance, title="bhattacharyya"):
    """The distance between Gaussian classes, which counts differences of covariance too."""

    own_covariances = True
    passes = 2

    def distances(self, classes: Moments, smoothing: Array) -> Iterator[Array]:
        return _chernoff(0.5, classes, smoothing)


class Chernoff(_Distance, title="chernoff"):
    """Minus the log of the integral of p^s q^(1-s), for Gaussian classes p and q, in order."""

    own_covariances = True
    passes = 2

    s: Annotated[Fraction, doc("The exponent. A half gives the Bhattacharyya distance.")] = 0.5

    def distances(self, classes: Moments, smoothing: Array) -> Iterator[Array]:
        return _chernoff(self.s, classes, smoothing)


def _euclidean(means: Array) -> Iterator[Array]:
    return (np.linalg.norm(means[one + 1 :] - mean, axis=2) for one, mean in enumerate(means))


def _chernoff(s: float, classes: Moments, smoothing: Array) -> Iterator[Array]:
    means, degrees = classes.mean, np.maximum(classes.count - 1, 1)
    covariances = classes.scatter / degrees[:, None, None, None] + smoothing
    _, log_dets = _whitened(covariances, means)
    for one in range(len(means) - 1):
        later = slice(one + 1, None)
        mixed = (1 - s) * covariances[one] + s * covariances[later]
        gaps, log_ratio = _whitened(mixed, means[later] - means[one])
        log_ratio -= (1 - s) * log_dets[one] + s * log_dets[later]
        yield (s * (1 - s) * (gaps**2).sum(axis=2) + log_ratio) / 2


def _pooled_covariance(classes: Moments) -> Array:
    return classes.scatter.sum(axis=0) / max(classes.count.sum() - len(classes.count), 1)


def _shrunk(classes: Moments, own_weights: Array, sizes: Array) -> Moments:
    """The classes, with each covariance shrunk towards the pooled one, column by column."""
    # A class's mean uses up one of its effective rows, whatever share of its weight that is.
    unbiased = divisor(classes.count * (1 - 1 / sizes))[:, None, None, None]
    own, rest = np.sqrt(own_weights), np.sqrt(1 - own_weights)
    scatter = classes.scatter / unbiased * own[..., None] * own[..., None, :]
    scatter += _pooled_covariance(classes) * rest[..., None] * rest[..., None, :]
    scatter *= np.maximum(classes.count - 1, 1)[:, None, None, None]
    return replace(classes, scatter=scatter)


def _smoothing(classes: Moments) -> Array:
    """What is added to each column's variance within classes."""
    overall = classes.pooled(np.ones((1, len(classes.count)), bool))
    return np.where(overall.varies, _VAR_SMOOTHING * overall.squares / overall.count, 1)[0]


def _whitened(covariances: Array, vectors: Array) -> tuple[Array, Array]:
    """L^-1 v for each covariance L L' and vector v, and the covariances' log determinants."""
    roots = np.sqrt(covariances) if vectors.shape[-1] == 1 else np.linalg.cholesky(covariances)
    pivots, whitened = diagonal_of(roots), vectors.copy()
    # NumPy has no triangular solve for a stack of matrices.
    for at in range(vectors.shape[-1]):
        whitened[..., at] -= np.vecdot(roots[..., at, :at], whitened[..., :at])
        whitened[..., at] /= pivots[..., at]
    return whitened, 2 * np.log(pivots).sum(axis=-1)
