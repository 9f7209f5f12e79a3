"""Criteria from counts of binned values. Entropies are in nats.

A column alone is scored from counts that merge. A subset's joint bins do not fit a summary, so its
columns are held in memory, a byte for each value.

Counts flatter a column that has many bins, so a score against a target is less its mean over
shuffles of that target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import reserving
from dimpipe.learners.problem import SubsetGroup, group_subsets
from dimpipe.params import Count, doc
from dimpipe.selection.filter import binning
from dimpipe.selection.filter.chance import consistency_by_chance
from dimpipe.selection.filter.criterion import Evidence, Filter, Ranking
from dimpipe.selection.search.trials import Criterion
from dimpipe.stats.columns import ColumnLoader, LoadedColumns, StackedRows, Subset

_FAMILY_SIZE = 64
# A table with fewer rows than this for each degree of freedom is tried with coarser bins too.
_ROWS_TO_FILL = 25
_ROUNDING = 1e-13


def _times_log(counts: Array) -> Array:
    return counts * np.log(np.maximum(counts, 1))


def entropy(counts: Array, axis: Any) -> Array:
    total = counts.sum(axis=axis)
    return (_times_log(total) - _times_log(counts).sum(axis=axis)) / total


def mutual_information(counts: Array) -> Array:
    """Beyond chance, from counts of labels x columns x bins."""
    from dimpipe.selection.filter.binning_loops import information

    found, by_chance = information(np.ascontiguousarray(counts))
    return np.where(found - by_chance > _ROUNDING, found - by_chance, 0)


def _freedom(counts: Array) -> int:
    """The degrees of freedom of one column's table."""
    return (counts.shape[0] - 1) * (counts.shape[2] - 1)


class Binned(Filter):
    joint = True
    peaks = True
    passes = 2

    n_bins: Annotated[
        Count, Field(ge=2, le=255), doc("Bins for each column, and for a numeric target.")
    ] = 10

    def bins(self, evidence: Evidence) -> bool:
        return True

    def _labels(self, evidence: Evidence) -> tuple[Array, int]:
        if evidence.target is None:
            return np.zeros(evidence.data.shape[0], np.int8), 1
        if evidence.n_classes:
            return evidence.y, evidence.n_classes
        return binning.binned_values(evidence.y, self.n_bins), self.n_bins

    def _edges(self, evidence: Evidence) -> Array:
        return binning.draw_edges(evidence.data, self.n_bins, evidence.seed)

    def _bins(self, evidence: Evidence) -> Dataset:
        return binning.with_edges(evidence.data, self._edges(evidence))

    def _output_meta(self, evidence: Evidence) -> Dataset:
        return binning.with_edges(evidence.data, np.zeros((self.n_bins, evidence.data.shape[1])))

    def _plan_counting(self, evidence: Evidence, tables: int) -> Access:
        bins = self._output_meta(evidence)
        with reserving(NUMBA_BYTES):
            counting = access(bins, binning.counting_footprint(bins, self.n_bins, tables))
            return max(binning.plan_edges(evidence.data), counting, key=lambda way: way.peak)

    def _counts(self, evidence: Evidence, bins: Dataset) -> Array:
        with reserving(NUMBA_BYTES):
            return binning.counts_by_label(bins, self.n_bins, *self._labels(evidence))


class _OfCounts(Binned):
    def of_counts(self, counts: Array) -> Array:
        """From counts of labels x columns x bins, where a subset's joint bins are one column."""
        raise NotImplementedError

    def spread(self, counts: Array) -> float:
        """About the standard deviation of one column's score over shuffles of the labels."""
        rows = counts.sum()
        return np.sqrt(min(_freedom(counts), rows) / 2) / rows

    def one_row(self, labels: Array) -> float:
        """About what one row adds to a score, given the sizes of the classes."""
        return 1 / labels.sum()

    def plan(self, evidence: Evidence, size: int) -> Access:
        counting = self._plan_counting(evidence, self._labels(evidence)[1])
        if size == 1:
            return counting
        with reserving(NUMBA_BYTES):
            holding = self._tables(evidence, self._output_meta(evidence)).plan(size)
        return max(counting, holding, key=lambda way: way.peak)

    def ranking(self, evidence: Evidence) -> Ranking:
        return Ranking(self.of_counts(self._counts(evidence, self._bins(evidence))))

    def criterion(self, evidence: Evidence) -> Criterion:
        data, edges = evidence.data, self._edges(evidence)
        tables = self._tables(evidence, binning.with_edges(data, edges))
        joint = _JointBins(self, *self._labels(evidence), binning.first_bins(data, edges))
        cost = 0.0
        if self.supervised and not evidence.sized:
            # The best of p columns of noise sets about log p rows apart, however sparse they are,
            # so a column must gain more than that (Foster and George's risk inflation criterion).
            cost = np.log(data.shape[1]) * self.one_row(np.bincount(joint.labels))
        return partial(_score, tables, joint, cost)

    def _tables(self, evidence: Evidence, bins: Dataset) -> ColumnLoader:
        rows, span = bins.shape[0], self._labels(evidence)[1]

        def working(size: int) -> int:
            cells = min(rows, self.n_bins ** min(size, 32))
            cell = 40 + 4 * self.n_bins + 24 * span
            return capacity().threads * (64 * rows + cells * cell)

        return ColumnLoader(StackedRows((bins,)), working, binning.BINS)


@dataclass(frozen=True, eq=False)
class _JointBins:
    """Scores subsets by the cells that their columns' bins make together.

    Cells soon outnumber the rows, and then show nothing. Coarser bins, and the columns one at a
    time, can only hold less of the target; so a subset is worth the most that any of them shows.
    """

    criterion: _OfCounts
    labels: Array
    span: int
    first_bins: Array

    def score(self, table: LoadedColumns, family: SubsetGroup) -> Array:
        """Subsets x 2: each one's score, and its spread by chance."""
        common, own = (family.columns[places].tolist() for places in family.shared_and_own())
        criterion, rows = self.criterion, len(self.labels)
        alone = cache(partial(self._alone, table))
        scores, crowded = np.full((len(own), 2), -np.inf), list(range(len(own)))
        for levels in _halvings(criterion.n_bins):
            joined = partial(self._joined, table, alone, levels)
            base = joined(np.zeros(rows, np.int32), common)
            waiting, crowded = crowded, []
            for at in waiting:
                counts = self._counts(joined(base, own[at]))
                score = criterion.of_counts(counts)[0]
                if score > scores[at, 0]:
                    scores[at] = score, criterion.spread(counts)
                if family.size > 1 and _ROWS_TO_FILL * _freedom(counts) > rows:
                    crowded.append(at)
            if not crowded:
                return scores
        single = cache(lambda column: criterion.of_counts(alone(column))[0])
        for at in crowded:
            scores[at, 0] = max(scores[at, 0], np.mean(list(map(single, common + own[at]))))
        return scores

    def _alone(self, table: LoadedColumns, column: int) -> Array:
        return self._counts(table.values[table.places([column])[0]], self.criterion.n_bins)

    def _joined(
        self,
        table: LoadedColumns,
        alone: Callable[[int], Array],
        levels: int,
        cells: Array,
        columns: list[int],
    ) -> Array:
        from dimpipe.selection.filter.binning_loops import merged_bins, split_cells

        for column, place in zip(columns, table.places(columns), strict=True):
            bins = table.values[place]
            if levels < self.criterion.n_bins:
                sizes = alone(column).sum(axis=(0, 1))
                bins = merged_bins(bins, sizes, self.first_bins[column], levels)
            cells = split_cells(cells, bins, levels)
        return cells

    def _counts(self, cells: Array, count: int = 0) -> Array:
        pairs = cells.astype(np.intp) * self.span + self.labels
        counts = np.bincount(pairs, minlength=(count or int(cells.max()) + 1) * self.span)
        return counts.reshape(-1, self.span).T[:, None]


def _halvings(n_bins: int) -> list[int]:
    return [n_bins] if n_bins == 2 else [n_bins, *_halvings((n_bins + 1) // 2)]


def _score(
    tables: ColumnLoader, joint: _JointBins, cost: float, subsets: Sequence[Subset]
) -> Array:
    found = np.empty((len(subsets), 2))
    with reserving(NUMBA_BYTES):
        for table, run in tables.holding(subsets):
            some = subsets[run.start : run.stop]
            batch = list(group_subsets(some, _FAMILY_SIZE, len(table.columns)))
            shared = joint, table
            parts = map_tasks(_score_family, shared, batch, label="scoring subsets")
            del shared, table  # so that the next table does not stand beside this one
            for family, values in zip(batch, parts, strict=True):
                found[run.start + np.array(family.places)] = values
    found[:, 0] -= [cost * (len(subset) - 1) for subset in subsets]
    # As two folds, a score less and plus its spread have that spread for their standard error.
    return found[:, :1] + found[:, 1:] * [-1, 1]


def _score_family(shared: tuple[_JointBins, LoadedColumns], family: SubsetGroup) -> Array:
    joint, table = shared
    return joint.score(table, family)


class Entropy(_OfCounts, title="entropy"):
    """The joint entropy of the columns, in bins of equal width. It needs no target."""

    supervised = False

    def _edges(self, evidence: Evidence) -> Array:
        # Bins of equal counts would give every continuous column the same entropy.
        return binning.draw_edges(evidence.data, self.n_bins, evidence.seed, binning.even_edges)

    def of_counts(self, counts: Array) -> Array:
        return entropy(counts.sum(axis=0), 1)


class ConditionalEntropy(_OfCounts, title="conditional_entropy"):
    """The entropy of the target that the columns leave. Lower is better."""

    sign = -1

    def of_counts(self, counts: Array) -> Array:
        return mutual_information(counts) - entropy(counts[:, 0].sum(axis=1), 0)


class MutualInformation(_OfCounts, title="mutual_information"):
    """The information that the columns together give about the target, beyond chance."""

    def of_counts(self, counts: Array) -> Array:
        return mutual_information(counts)


class Consistency(_OfCounts, title="consistency"):
    """The share of rows in the commonest class of the rows with their bins (Liu and Setiono).

    Classes weigh the same, and what chance adds to the share is taken off.
    """

    def of_counts(self, counts: Array) -> Array:
        labels = counts[:, 0].sum(axis=1)
        shares = counts / np.maximum(labels, 1)[:, None, None]
        gain = shares.max(axis=0).sum(axis=1) - consistency_by_chance(counts)
        return (1 + np.where(gain > _ROUNDING, gain, 0)) / np.count_nonzero(labels)

    def spread(self, counts: Array) -> float:
        return np.sqrt(self.one_row(counts[:, 0].sum(axis=1))) / 2

    def one_row(self, labels: Array) -> float:
        return float(np.mean(1 / labels[labels > 0]) / np.count_nonzero(labels))
