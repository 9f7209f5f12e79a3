"""Criteria from counts of binned values. Entropies are in nats.

A column alone is scored from counts that merge. A subset's joint bins do not fit a summary, so its
columns are held in memory, a byte for each value.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dimpipe.algorithms.table import Rows, Subset, Table, Tables
from dimpipe.core.budget import NUMBA_BYTES
from dimpipe.core.dataset import Dataset
from dimpipe.core.engine import capacity
from dimpipe.core.layout import Access, access
from dimpipe.core.passes import map_tasks
from dimpipe.core.session import reserving
from dimpipe.declare import Count, doc
from dimpipe.learners.problem import Family, families
from dimpipe.numerics.arrays import Array
from dimpipe.selection.filters import binning
from dimpipe.selection.filters.criterion import Evidence, Filter, Ranking
from dimpipe.selection.trials import Criterion

_FAMILY_SIZE = 64


def _times_log(counts: Array) -> Array:
    return counts * np.log(np.maximum(counts, 1))


def entropy(counts: Array, axis: Any) -> Array:
    total = counts.sum(axis=axis)
    return (_times_log(total) - _times_log(counts).sum(axis=axis)) / total


def mutual_information(counts: Array) -> Array:
    """From counts of labels x columns x bins."""
    apart = entropy(counts.sum(axis=0), 1) + entropy(counts.sum(axis=2), 0)
    return np.maximum(apart - entropy(counts, (0, 2)), 0)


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

    def _bins(self, evidence: Evidence) -> Dataset:
        return binning.binned(evidence.data, self.n_bins, evidence.seed)

    def _outline(self, evidence: Evidence) -> Dataset:
        return binning.with_edges(evidence.data, np.zeros((self.n_bins, evidence.data.shape[1])))

    def _plan_counting(self, evidence: Evidence, tables: int) -> Access:
        bins = self._outline(evidence)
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

    def plan(self, evidence: Evidence, size: int) -> Access:
        counting = self._plan_counting(evidence, self._labels(evidence)[1])
        if size == 1:
            return counting
        with reserving(NUMBA_BYTES):
            holding = self._tables(evidence, self._outline(evidence)).plan(size)
        return max(counting, holding, key=lambda way: way.peak)

    def ranking(self, evidence: Evidence) -> Ranking:
        return Ranking(self.of_counts(self._counts(evidence, self._bins(evidence))))

    def criterion(self, evidence: Evidence) -> Criterion:
        tables = self._tables(evidence, self._bins(evidence))
        return partial(self._score, tables, *self._labels(evidence))

    def _tables(self, evidence: Evidence, bins: Dataset) -> Tables:
        rows, span = bins.shape[0], self._labels(evidence)[1]

        def working(size: int) -> int:
            cells = min(rows, self.n_bins ** min(size, 32))
            return capacity().threads * (32 * rows + cells * (4 * self.n_bins + 24 * span))

        return Tables(Rows((bins,)), working, binning.BINS)

    def _score(self, tables: Tables, labels: Array, span: int, subsets: Sequence[Subset]) -> Array:
        scores = np.empty((len(subsets), 1))
        with reserving(NUMBA_BYTES):
            for table, run in tables.holding(subsets):
                some = subsets[run.start : run.stop]
                batch = list(families(some, _FAMILY_SIZE, len(table.columns)))
                shared = self, table, labels, span
                found = map_tasks(_score_family, shared, batch, label="scoring subsets")
                del shared, table  # so that the next table does not stand beside this one
                for family, values in zip(batch, found, strict=True):
                    scores[run.start + np.array(family.places), 0] = values
        return scores


def _score_family(shared: tuple[_OfCounts, Table, Array, int], family: Family) -> Array:
    from dimpipe.numerics.counting import split_cells

    criterion, table, labels, span = shared

    def joined(cells: Array, columns: Array) -> Array:
        for place in table.places(family.columns[columns]):
            cells = split_cells(cells, table.values[place], criterion.n_bins)
        return cells

    common, own = family.shared_and_own()
    base, scores = joined(np.zeros(len(labels), np.int32), common), []
    for columns in own:
        cells = joined(base, columns)
        pairs = cells.astype(np.intp) * span + labels
        counts = np.bincount(pairs, minlength=(int(cells.max()) + 1) * span)
        scores.append(criterion.of_counts(counts.reshape(-1, span).T[:, None])[0])
    return np.array(scores)


class Entropy(_OfCounts, title="entropy"):
    """The joint entropy of the columns, in bins of equal width. It needs no target."""

    supervised = False

    def _bins(self, evidence: Evidence) -> Dataset:
        # Bins of equal counts would give every continuous column the same entropy.
        return binning.binned(evidence.data, self.n_bins, evidence.seed, binning.even_edges)

    def of_counts(self, counts: Array) -> Array:
        return entropy(counts.sum(axis=0), 1)


class ConditionalEntropy(_OfCounts, title="conditional_entropy"):
    """The entropy of the target that the columns leave. Lower is better."""

    sign = -1

    def of_counts(self, counts: Array) -> Array:
        cells = counts.sum(axis=0)
        return (_times_log(counts).sum(axis=0) - _times_log(cells)).sum(axis=1) / cells.sum(axis=1)


class MutualInformation(_OfCounts, title="mutual_information"):
    """The information that the columns together give about the target: the information gain."""

    def of_counts(self, counts: Array) -> Array:
        return mutual_information(counts)


class Consistency(_OfCounts, title="consistency"):
    """The share of rows in the commonest class of the rows with their bins (Liu and Setiono)."""

    def of_counts(self, counts: Array) -> Array:
        return counts.max(axis=0).sum(axis=1) / counts.sum(axis=(0, 2))
