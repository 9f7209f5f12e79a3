"""Distances between classes, from their moments: the mean over pairs, weighted by their sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.moments import Moments
from dimpipe.engine.access import Access
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.session import reserving
from dimpipe.learners.linear.least_squares import FAMILY_SIZE, SPARE_COLUMNS, algebra_bytes
from dimpipe.learners.linear.solving import submatrices
from dimpipe.learners.problem import group_subsets
from dimpipe.params import Fraction, doc
from dimpipe.selection.filter.criterion import Evidence, Filter, Ranking
from dimpipe.selection.filter.higher_moments import column_shapes, plan_shapes
from dimpipe.selection.search.trials import Criterion
from dimpipe.stats.columns import Subset
from dimpipe.stats.grouped import Grouping, GroupMoments

# This share of a column's variance is added within each class, so that a column which is constant
# in one, or repeats another, gives a large distance and not an infinite one.
_FLOOR = 1e-9
_BATCH_CELLS = 2**19
# The pooled variance counts for as much as this many Gaussian rows of a class's own.
_PRIOR_ROWS = 10


def by_class(evidence: Evidence) -> Grouping:
    return Grouping(evidence.rows, evidence.y, evidence.n_classes, diagonal=True)


class _Distance(Filter):
    only = "classification"
    joint = True
    own_covariances: ClassVar[bool] = False

    def pairs(self, classes: Moments, floor: Array) -> Iterator[Array]:
        """From each class to the later ones, for each subset. `floor` adds to a covariance."""
        raise NotImplementedError

    def _trust(self, evidence: Evidence) -> Array | None:
        """Classes x columns: the weight of a class's own variance against the pooled one."""
        return None

    def _grouping(self, evidence: Evidence, size: int) -> Grouping:
        pool, width = 1 if self.own_covariances else evidence.n_classes, evidence.data.shape[1]
        if size == 1:
            return replace(by_class(evidence), working=96 * evidence.n_classes * width)
        working = algebra_bytes(evidence.n_classes // pool, size, width) + 64 * _BATCH_CELLS
        return replace(by_class(evidence), diagonal=False, working=working, pool=pool)

    def plan(self, evidence: Evidence, size: int) -> Access:
        return self._grouping(evidence, size).plan()

    def ranking(self, evidence: Evidence) -> Ranking:
        trust, classes = self._trust(evidence), by_class(evidence).full_moments()
        floor = _floors(classes)[:, None, None]
        alone = Moments(classes.count, classes.mean[..., None], classes.scatter[..., None, None])
        if trust is not None:
            alone = _shrunk(alone, trust[..., None])
        return Ranking(self._mean_over_pairs(alone, floor))

    def criterion(self, evidence: Evidence) -> Criterion:
        return partial(self._score, self._trust(evidence), self._grouping(evidence, 2).moments())

    def _score(
        self, trust: Array | None, moments: GroupMoments, subsets: Sequence[Subset]
    ) -> Array:
        scores = np.empty((len(subsets), 1))
        cells = len(moments.count) * max(map(len, subsets)) ** 2
        most = int(np.clip(_BATCH_CELLS // cells, 1, FAMILY_SIZE))
        for family in group_subsets(subsets, most, SPARE_COLUMNS):
            classes, members = moments.select(family.columns), family.members
            floors = _floors(classes)
            each = Moments(
                classes.count, classes.mean[:, members], submatrices(classes.scatter, members)
            )
            if trust is not None:
                each = _shrunk(each, trust[:, family.columns[members]])
            scores[family.places, 0] = self._mean_over_pairs(
                each, submatrices(np.diag(floors), members)
            )
        return scores

    def _mean_over_pairs(self, classes: Moments, floor: Array) -> Array:
        counts = classes.count
        total = np.zeros(len(floor))
        for one, distances in enumerate(self.pairs(classes, floor)):
            total += counts[one] * counts[one + 1 :] @ distances
        return total / ((counts.sum() ** 2 - counts @ counts) / 2)


def _shrunk(classes: Moments, trust: Array) -> Moments:
    """With each class's covariance drawn towards the pooled one, column by column."""
    freedom = np.maximum(classes.count - 1, 1)[:, None, None, None]
    pooled = classes.scatter.sum(axis=0) / max(classes.count.sum() - len(classes.count), 1)
    own, rest = np.sqrt(trust), np.sqrt(1 - trust)
    scatter = classes.scatter * own[..., None] * own[..., None, :]
    scatter += freedom * pooled * rest[..., None] * rest[..., None, :]
    return replace(classes, scatter=scatter)


def _floors(classes: Moments) -> Array:
    overall = classes.pooled(np.ones((1, len(classes.count)), bool))
    return np.where(overall.varies, _FLOOR * overall.squares / overall.count, 1)[0]


def _whitened(covariances: Array, vectors: Array) -> tuple[Array, Array]:
    """The vectors in units of the covariances, and the covariances' log determinants."""
    roots = np.sqrt(covariances) if vectors.shape[-1] == 1 else np.linalg.cholesky(covariances)
    pivots, whitened = np.einsum("...ii->...i", roots), vectors.copy()
    # NumPy has no triangular solve for a stack of matrices.
    for at in range(vectors.shape[-1]):
        whitened[..., at] -= np.vecdot(roots[..., at, :at], whitened[..., :at])
        whitened[..., at] /= pivots[..., at]
    return whitened, 2 * np.log(pivots).sum(axis=-1)


def _lengths(means: Array) -> Iterator[Array]:
    return (np.linalg.norm(means[one + 1 :] - mean, axis=2) for one, mean in enumerate(means))


def _chernoff(weight: float, classes: Moments, floor: Array) -> Iterator[Array]:
    means, freedom = classes.mean, np.maximum(classes.count - 1, 1)
    covariances = classes.scatter / freedom[:, None, None, None] + floor
    _, logs = _whitened(covariances, means)
    for one in range(len(means) - 1):
        mixed = (1 - weight) * covariances[one] + weight * covariances[one + 1 :]
        gaps, spread = _whitened(mixed, means[one + 1 :] - means[one])
        spread -= (1 - weight) * logs[one] + weight * logs[one + 1 :]
        yield (weight * (1 - weight) * (gaps**2).sum(axis=2) + spread) / 2


class Euclidean(_Distance, title="euclidean"):
    """The distance between class means."""

    def pairs(self, classes: Moments, floor: Array) -> Iterator[Array]:
        return _lengths(classes.mean)


class Mahalanobis(_Distance, title="mahalanobis"):
    """The distance between class means, in units of the covariance within classes."""

    def pairs(self, classes: Moments, floor: Array) -> Iterator[Array]:
        freedom = max(classes.count.sum() - len(classes.count), 1)
        pooled = classes.scatter.sum(axis=0) / freedom + floor
        return _lengths(_whitened(pooled, classes.mean - classes.mean[0])[0])


class _OwnCovariances(_Distance):
    own_covariances = True
    passes = 2

    def plan(self, evidence: Evidence, size: int) -> Access:
        with reserving(NUMBA_BYTES + 8 * evidence.n_classes * evidence.data.shape[1]):
            moments = super().plan(evidence, size)
        shapes = plan_shapes(evidence.data, evidence.n_classes)
        return max(moments, shapes, key=lambda way: way.peak)

    def _trust(self, evidence: Evidence) -> Array:
        # A variance from n rows is as precise as one from 2 n / (kurtosis - 1) Gaussian rows.
        # In a nearly empty column that is about twice the number of values that are not zero.
        kurtosis = column_shapes(evidence.data, evidence.y, evidence.n_classes).kurtosis
        rows = np.outer(np.bincount(evidence.y) - 1, 2 / (np.maximum(kurtosis, 3) - 1))
        return rows / (rows + _PRIOR_ROWS)


class Bhattacharyya(_OwnCovariances, title="bhattacharyya"):
    """The distance between Gaussian classes, which counts differences of covariance too."""

    def pairs(self, classes: Moments, floor: Array) -> Iterator[Array]:
        return _chernoff(0.5, classes, floor)


class Chernoff(_OwnCovariances, title="chernoff"):
    """Minus the log of the integral of p^s q^(1-s), for Gaussian classes p and q, in order."""

    s: Annotated[Fraction, doc("The exponent. A half gives the Bhattacharyya distance.")] = 0.5

    def pairs(self, classes: Moments, floor: Array) -> Iterator[Array]:
        return _chernoff(self.s, classes, floor)
