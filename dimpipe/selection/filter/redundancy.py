"""Criteria that weigh each column's relevance to the target against its redundancy with the others.

A constant column counts as wholly redundant. By the formulas it shares nothing with any other, and
would be chosen ahead of useful columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, highest
from dimpipe.engine.session import reserving
from dimpipe.learners.linear.least_squares import FAMILY_SIZE, SPARE_COLUMNS, algebra_bytes
from dimpipe.learners.linear.solving import submatrices, unit_diagonal
from dimpipe.learners.problem import SubsetFamily, subset_families
from dimpipe.learners.scoring.metrics import ratio
from dimpipe.learners.uses_target import LabelledData
from dimpipe.selection.filter import binning
from dimpipe.selection.filter.higher_moments import plan_higher_moments
from dimpipe.selection.filter.information import Binned, entropy, mutual_information
from dimpipe.selection.filter.significance import (
    DEFAULT_FDR,
    Association,
    benjamini_hochberg,
    g_statistics,
)
from dimpipe.selection.search.trials import Criterion
from dimpipe.stats.columns import StackedRows, Subset
from dimpipe.stats.grouped import Grouping, GroupMoments, as_column
from dimpipe.storage.masks import repeated

_COUNTS_PER_PASS = 2**20
# Subsets that are scored together have at most this many columns beyond those of one.
_SPARE_BINNED_COLUMNS = 1024
_BATCH_CELLS = 2**20


@dataclass(eq=False)
class _Redundancies:
    """The matrix of the redundancy of each pair of columns. Its rows are found when first needed.

    A column whose row is needed is an anchor. All but one of a subset's columns must be anchors.
    """

    bins: Dataset
    n_bins: int
    measure: Callable[[Array], Array]
    rows: dict[int, Array] = field(default_factory=dict)

    def sum_over_pairs(self, family: SubsetFamily) -> Array:
        """For each subset, the sum over the pairs of its columns."""
        shared, own = (family.columns[positions] for positions in family.shared_and_own())
        if not own.size:
            # There is just one subset. Spare the row of a column that has none yet.
            shared = np.array(sorted(shared.tolist(), key=lambda column: column not in self.rows))
            shared, own = shared[:-1], shared[None, -1:]
        anchors, anchor_numbers = np.unique(own[:, :-1], return_inverse=True)
        self._find_rows(sorted({*shared.tolist(), *anchors.tolist()} - set(self.rows)))
        # Each column is paired with those after it: first the shared ones, then a subset's own.
        totals = np.zeros(len(own))
        for after, column in enumerate(shared.tolist(), 1):
            totals += self.rows[column][shared[after:]].sum() + self.rows[column][own].sum(axis=1)
        matrix = np.array([self.rows[column][family.columns] for column in anchors.tolist()])
        positions = np.searchsorted(family.columns, own)
        for after, numbers in enumerate(anchor_numbers.reshape(len(own), -1).T, 1):
            totals += matrix[numbers[:, None], positions[:, after:]].sum(axis=1)
        return totals

    def _find_rows(self, anchors: list[int]) -> None:
        step = _anchors_per_pass(self.bins.shape[1], self.n_bins)
        for start in range(0, len(anchors), step):
            some = anchors[start : start + step]
            # No plan can know how many rows a random search will come to need.
            held = 8 * self.bins.shape[1] * len(self.rows)
            counts = binning.counts_by_column(self.bins, self.n_bins, some, held)
            self.rows.update(zip(some, map(self.measure, counts), strict=True))


def _anchors_per_pass(width: int, n_bins: int) -> int:
    return min(max(_COUNTS_PER_PASS // (width * n_bins**2), 1), width)


class _Pairwise(Binned):
    scores_columns = False
    passes = 3

    def measure(self, counts: Array) -> Array:
        """The dependence between each column and the labels, which may be another column's bins."""
        raise NotImplementedError

    def max_measure(self) -> float:
        raise NotImplementedError

    def merit(self, relevance: Array, redundancy: Array, size: int) -> Array:
        """Subsets' scores, from the sum over each one's columns and the sum over its pairs."""
        raise NotImplementedError

    def subset_scorer(self, labelled: LabelledData, seed: int, auto_size: bool) -> Criterion:
        bins, _ = self._binned(labelled, seed)
        [bins] = StackedRows((bins,)).for_many_passes().parts
        counts = self._counts(labelled, bins)
        relevance = self.measure(counts) - self._level_costs(labelled)
        if auto_size:
            relevance = np.where(_significant(_g_test(counts), relevance), relevance, 0)
        pairs = _Redundancies(bins, self._most_bins(labelled), self._redundancy)
        return partial(self._score, relevance, pairs)

    def _redundancy(self, counts: Array) -> Array:
        bins_in_use = np.minimum(counts.any(axis=0).sum(axis=1), counts.any(axis=2).sum(axis=0))
        return np.where(bins_in_use > 1, self.measure(counts), self.max_measure())

    def _score(self, relevance: Array, pairs: _Redundancies, subsets: Sequence[Subset]) -> Array:
        scores = np.empty((len(subsets), 1))
        for family in subset_families(subsets, len(subsets), _SPARE_BINNED_COLUMNS):
            totals = relevance[family.columns][family.members].sum(axis=1)
            scores[family.places, 0] = self.merit(totals, pairs.sum_over_pairs(family), family.size)
        return scores

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        bins, n_bins = self._bins_meta(labelled), self._most_bins(labelled)
        anchor_bins = n_bins * _anchors_per_pass(bins.shape[1], n_bins)
        with reserving(StackedRows((bins,)).kept_bytes + 8 * bins.shape[1] * size):
            return self._plan_counting(labelled, max(self._n_labels(labelled), anchor_bins))


class Mrmr(_Pairwise, title="mrmr"):
    """Information about the target, less the mean shared with the other columns (Peng et al.)."""

    # Its score rises with every column that is more relevant than redundant.
    has_best_size = False
    in_nats = True

    def measure(self, counts: Array) -> Array:
        return mutual_information(counts)

    def max_measure(self) -> float:
        return np.log(self.n_bins)

    def merit(self, relevance: Array, redundancy: Array, size: int) -> Array:
        # Scaled so that a forward search adds the columns that the published greedy rule does.
        return relevance - redundancy / max(size - 1, 1)


class Cfs(_Pairwise, title="cfs"):
    """Hall's merit: by symmetric uncertainty for classes, and by correlation for numbers."""

    def measure(self, counts: Array) -> Array:
        entropies = entropy(counts.sum(axis=0), 1) + entropy(counts.sum(axis=2), 0)
        return ratio(2 * mutual_information(counts), entropies)

    def max_measure(self) -> float:
        return 1.0

    def merit(self, relevance: Array, redundancy: Array, size: int) -> Array:
        return relevance / np.sqrt(size + 2 * redundancy)

    def subset_scorer(self, labelled: LabelledData, seed: int, auto_size: bool) -> Criterion:
        if labelled.n_classes:
            return super().subset_scorer(labelled, seed, auto_size)
        relevant = np.ones(labelled.rows.shape[1], bool)
        if auto_size:
            association = Association.of(labelled)
            relevant = _significant(association.pvalues(), association.r_squared)
        moments = _columns_and_target(labelled, 1).moments()
        return partial(self._score_by_correlation, relevant, moments)

    def _score_by_correlation(
        self, relevant: Array, moments: GroupMoments, subsets: Sequence[Subset]
    ) -> Array:
        scores = np.empty((len(subsets), 1))
        most = int(np.clip(_BATCH_CELLS // max(map(len, subsets)) ** 2, 1, FAMILY_SIZE))
        for family in subset_families(subsets, most, SPARE_COLUMNS):
            selected = moments.select(np.append(family.columns, -1))  # the target comes last
            [correlations], _ = unit_diagonal(selected.scatter, selected.varies)
            correlations = np.abs(correlations)
            constant = np.flatnonzero(~selected.varies[0, :-1])
            correlations[constant, :-1] = correlations[:-1, constant] = 1
            np.fill_diagonal(correlations, 0)
            redundancy = submatrices(correlations, family.members).sum(axis=(1, 2)) / 2
            relevance = np.where(relevant[family.columns], correlations[-1, :-1], 0)
            totals = relevance[family.members].sum(axis=1)
            scores[family.places, 0] = self.merit(totals, redundancy, family.size)
        return scores

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        if labelled.n_classes:
            return super().plan(labelled, size, auto_size)
        moments = _columns_and_target(labelled, size).plan()
        if not auto_size:
            return moments
        return highest([moments, plan_higher_moments(labelled)])

    def uses_numba(self, labelled: LabelledData, auto_size: bool) -> bool:
        return auto_size or self.uses_bins(labelled)

    def uses_bins(self, labelled: LabelledData) -> bool:
        return labelled.n_classes > 0

    def needs_numbers(self, labelled: LabelledData) -> bool:
        return not self.uses_bins(labelled)


def _significant(pvalues: Array, relevance: Array) -> Array:
    """A mask of the columns that pass false discovery control, or else of the most relevant.

    The merit rises with every independent column of noise. So when it is to choose the size, the
    other columns' relevance is set to 0.
    """
    significant = benjamini_hochberg(pvalues) <= DEFAULT_FDR
    if not significant.any():
        significant[np.argmax(relevance)] = True
    return significant


def _g_test(counts: Array) -> Array:
    """Each column's p-value, by a G-test that is centred on the statistic's exact mean."""
    from scipy.special import chdtrc

    return chdtrc(*g_statistics(counts))


def _columns_and_target(labelled: LabelledData, size: int) -> Grouping:
    """All the rows as one group, with the target as a last column."""
    n_rows, width = labelled.rows.shape
    group, working = repeated(np.zeros(1, np.int8), [n_rows]), algebra_bytes(1, size, width)
    return Grouping(labelled.rows, group, 1, response=as_column(labelled.y), working=working)
