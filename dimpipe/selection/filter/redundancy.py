"""Criteria that weigh each column's relevance against its overlap with the others, pair by pair.

A constant column counts as wholly redundant. By the formulas it overlaps nothing, and would be
chosen ahead of useful columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.session import reserving
from dimpipe.learners.linear.least_squares import FAMILY_SIZE, SPARE_COLUMNS, algebra_bytes
from dimpipe.learners.linear.solving import submatrices, unit_diagonal
from dimpipe.learners.problem import SubsetGroup, group_subsets
from dimpipe.learners.scoring.metrics import ratio
from dimpipe.selection.filter import binning
from dimpipe.selection.filter.criterion import Evidence
from dimpipe.selection.filter.higher_moments import plan_shapes
from dimpipe.selection.filter.information import Binned, entropy, mutual_information
from dimpipe.selection.filter.significance import USUAL_FDR, Association, adjusted
from dimpipe.selection.search.trials import Criterion
from dimpipe.stats.columns import StackedRows, Subset
from dimpipe.stats.grouped import Grouping, GroupMoments

# The counts that one pass gathers.
_COUNT_BYTES = 2**23
_SPARE_COLUMNS = 1024


@dataclass(eq=False)
class _Pairs:
    """A measure between columns, counted for one column against all as subsets come to need it."""

    bins: Dataset
    n_bins: int
    measure: Callable[[Array], Array]
    known: dict[int, Array] = field(default_factory=dict)

    def sums(self, family: SubsetGroup) -> Array:
        """Over the pairs in each subset."""
        shared, own = (family.columns[places] for places in family.shared_and_own())
        if not own.size:
            shared = np.array(sorted(shared.tolist(), key=lambda one: one not in self.known))
            shared, own = shared[:-1], shared[None, -1:]
        # All but one column of a subset are enough for its pairs.
        anchors, places = np.unique(own[:, :-1], return_inverse=True)
        self._count(sorted({*shared.tolist(), *anchors.tolist()} - set(self.known)))
        totals = np.zeros(len(own))
        for at, column in enumerate(shared.tolist(), 1):
            totals += self.known[column][shared[at:]].sum() + self.known[column][own].sum(axis=1)
        inner = np.searchsorted(family.columns, own)
        table = np.array([self.known[column][family.columns] for column in anchors.tolist()])
        for at, rows in enumerate(places.reshape(len(own), -1).T, 1):
            totals += table[rows[:, None], inner[:, at:]].sum(axis=1)
        return totals

    def _count(self, anchors: list[int]) -> None:
        step = anchors_per_pass(self.bins.shape[1], self.n_bins)
        for start in range(0, len(anchors), step):
            some = anchors[start : start + step]
            with reserving(NUMBA_BYTES + 8 * self.bins.shape[1] * len(self.known)):
                counts = binning.counts_by_column(self.bins, self.n_bins, some)
            self.known.update(zip(some, map(self.measure, counts), strict=True))


def anchors_per_pass(width: int, n_bins: int) -> int:
    return min(max(_COUNT_BYTES // (8 * width * n_bins**2), 1), width)


class _Pairwise(Binned):
    ranks = False
    passes = 3

    def measure(self, counts: Array) -> Array:
        raise NotImplementedError

    def most(self) -> float:
        """That `measure` can be."""
        raise NotImplementedError

    def _relevance(self, evidence: Evidence, counts: Array) -> Array:
        return self.measure(counts)

    def _overlap(self, counts: Array) -> Array:
        filled = np.minimum(counts.any(axis=0).sum(axis=1), counts.any(axis=2).sum(axis=0))
        return np.where(filled > 1, self.measure(counts), self.most())

    def merit(self, relevance: Array, overlap: Array, size: int) -> Array:
        """From each subset's sum over its columns, and its sum over pairs of them."""
        raise NotImplementedError

    def plan(self, evidence: Evidence, size: int) -> Access:
        width = evidence.data.shape[1]
        tables = max(self._labels(evidence)[1], self.n_bins * anchors_per_pass(width, self.n_bins))
        with reserving(8 * width * size + StackedRows((self._output_meta(evidence),)).kept_bytes):
            return self._plan_counting(evidence, tables)

    def criterion(self, evidence: Evidence) -> Criterion:
        bins = self._bins(evidence)
        with reserving(NUMBA_BYTES):
            [bins] = StackedRows((bins,)).for_many_passes().parts
        relevance = self._relevance(evidence, self._counts(evidence, bins))
        return partial(self._score, relevance, _Pairs(bins, self.n_bins, self._overlap))

    def _score(self, relevance: Array, pairs: _Pairs, subsets: Sequence[Subset]) -> Array:
        scores = np.empty((len(subsets), 1))
        for family in group_subsets(subsets, len(subsets), _SPARE_COLUMNS):
            totals, size = relevance[family.columns][family.members].sum(axis=1), family.size
            scores[family.places, 0] = self.merit(totals, pairs.sums(family), size)
        return scores


class Mrmr(_Pairwise, title="mrmr"):
    """Information about the target, less the mean shared with the other columns (Peng et al.)."""

    # Its score rises with every column that is more relevant than redundant, and is not a measure
    # of the whole subset's worth.
    peaks = False

    def measure(self, counts: Array) -> Array:
        return mutual_information(counts)

    def most(self) -> float:
        return np.log(self.n_bins)

    def merit(self, relevance: Array, overlap: Array, size: int) -> Array:
        # Scaled so that a forward search adds the columns that the published greedy rule does.
        return relevance - overlap / max(size - 1, 1)


class Cfs(_Pairwise, title="cfs"):
    """Hall's merit: by symmetric uncertainty for classes, and by correlation for numbers."""

    def measure(self, counts: Array) -> Array:
        apart = entropy(counts.sum(axis=0), 1) + entropy(counts.sum(axis=2), 0)
        return ratio(2 * mutual_information(counts), apart)

    def most(self) -> float:
        return 1.0

    def _relevance(self, evidence: Evidence, counts: Array) -> Array:
        relevance = self.measure(counts)
        return relevance if evidence.sized else relevance * _credible(_g_test(counts), relevance)

    def merit(self, relevance: Array, overlap: Array, size: int) -> Array:
        return relevance / np.sqrt(size + 2 * overlap)

    def bins(self, evidence: Evidence) -> bool:
        return evidence.n_classes > 0

    def plan(self, evidence: Evidence, size: int) -> Access:
        if evidence.n_classes:
            return super().plan(evidence, size)
        if evidence.sized:
            return _with_target(evidence, size).plan()
        with reserving(NUMBA_BYTES):
            moments = _with_target(evidence, size).plan()
        return max(moments, plan_shapes(evidence.data, 0), key=lambda way: way.peak)

    def criterion(self, evidence: Evidence) -> Criterion:
        if evidence.n_classes:
            return super().criterion(evidence)
        credible = np.ones(evidence.data.shape[1], bool)
        if not evidence.sized:
            association = Association.of(evidence)
            credible = _credible(association.pvalues(), association.explained)
        return partial(self._of_correlations, credible, _with_target(evidence, 1).moments())

    def _of_correlations(
        self, credible: Array, moments: GroupMoments, subsets: Sequence[Subset]
    ) -> Array:
        scores = np.empty((len(subsets), 1))
        most = int(np.clip(2**20 // max(map(len, subsets)) ** 2, 1, FAMILY_SIZE))
        for family in group_subsets(subsets, most, SPARE_COLUMNS):
            stack = moments.select(np.append(family.columns, -1))
            sizes, members = (
                np.abs(unit_diagonal(stack.scatter, stack.varies)[0][0]),
                family.members,
            )
            constant = np.flatnonzero(~stack.varies[0, :-1])
            sizes[constant, :-1] = sizes[:-1, constant] = 1
            np.fill_diagonal(sizes, 0)
            overlap = submatrices(sizes, members).sum(axis=(1, 2)) / 2
            relevance = (sizes[-1, :-1] * credible[family.columns])[members].sum(axis=1)
            scores[family.places, 0] = self.merit(relevance, overlap, family.size)
        return scores


def _credible(pvalues: Array, relevance: Array) -> Array:
    """The columns that pass false discovery control, or else the best.

    The merit rises with every column of noise that overlaps no other, so where it is to choose a
    size, only these have any relevance.
    """
    credible = adjusted(pvalues) <= USUAL_FDR
    if not credible.any():
        credible[np.argmax(relevance)] = True
    return credible


def _g_test(counts: Array) -> Array:
    """P-values of the information beyond chance."""
    from scipy.special import chdtrc

    from dimpipe.selection.filter.binning_loops import information

    statistic, mean = 2 * counts[:, 0].sum() * np.array(information(counts))
    freedom = (counts.any(axis=0).sum(axis=1) - 1) * (len(counts) - 1)
    # Small counts can raise the statistic's mean, and its spread with it.
    freedom = np.maximum(np.maximum(freedom, 1), mean)
    return chdtrc(freedom, freedom + np.maximum(statistic - mean, 0))


def _with_target(evidence: Evidence, size: int) -> Grouping:
    rows, width = evidence.data.shape
    together, working = np.zeros(rows, np.int8), algebra_bytes(1, size, width)
    return Grouping(evidence.rows, together, 1, response=evidence.y[:, None], working=working)
