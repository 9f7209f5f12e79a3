"""Criteria from contingency tables of binned values. Entropies are in nats.

`counts` is always labels x columns x bins. A subset is scored as one column whose bins, or cells,
are the combinations of its columns' bins. Such tables cannot be summed block by block, so a search
holds the columns in memory, a byte for each value.

A column with many bins seems informative by chance alone, so a score's expected value over
shuffles of the target is subtracted from it. A category's bins are its levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access, highest
from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks
from dimpipe.errors import DataError
from dimpipe.learners.problem import SubsetFamily, subset_families
from dimpipe.learners.uses_target import LabelledData
from dimpipe.params import Count, doc
from dimpipe.selection.filter import binning
from dimpipe.selection.filter.criterion import CodedData, Filter, Ranking
from dimpipe.selection.search.trials import Criterion, best_first
from dimpipe.selection.variables import Variables, variable_names
from dimpipe.stats.columns import ColumnLoader, LoadedColumns, StackedRows, Subset
from dimpipe.storage.masks import repeated

_SUBSETS_PER_TASK = 64
# A table with fewer rows than this for each degree of freedom is tried with coarser bins too.
_ROWS_PER_DEGREE = 25
_ROUNDING = 1e-13
_MOST_BINS = 255
# A category must gain this many standard deviations of chance, less those of a numeric column.
_LEVEL_COST = 2
# Consistency by chance is simulated with this many shuffles, for cells whose sizes grow by this
# factor, and interpolated between them.
_SHUFFLES = 512
_SIZE_FACTOR = 1.4


def entropy(counts: Array, axis: int) -> Array:
    """The entropy of the histograms that lie along this axis."""
    total = counts.sum(axis=axis)
    return (_x_log_x(total) - _x_log_x(counts).sum(axis=axis)) / total


def mutual_information(counts: Array) -> Array:
    """Each column's mutual information with the labels, beyond chance."""
    from dimpipe.selection.filter.binning_loops import information_and_expected

    information, expected = information_and_expected(np.ascontiguousarray(counts))
    return _positive_part(information - expected)


class Binned(Filter):
    """The base of criteria that cut the columns into bins."""

    scores_subsets = True
    has_best_size = True
    passes = 2
    in_nats: ClassVar[bool] = False
    """Whether it measures information about the target."""

    n_bins: Annotated[
        Count, Field(ge=2, le=_MOST_BINS), doc("Bins for each column, and for a numeric target.")
    ] = 10

    def uses_bins(self, labelled: LabelledData) -> bool:
        return True

    def _labels(self, labelled: LabelledData) -> Array:
        """Each row's class, or the bin of its numeric target, or 0 if there is no target."""
        if labelled.target is None:
            return repeated(np.zeros(1, np.int8), labelled.rows.shape[:1])
        y = labelled.y
        return y if labelled.n_classes else binning.binned_vector(y, self.n_bins)

    def _n_labels(self, labelled: LabelledData) -> int:
        if labelled.target is None:
            return 1
        return labelled.n_classes or self.n_bins

    def _most_bins(self, labelled: LabelledData) -> int:
        """The bins of the column that has most. Gaps have one more."""
        data = labelled.dataset
        sizes = Variables.of(data).sizes
        if sizes.max() > _MOST_BINS:
            raise DataError(
                f'{data.name}, column "{variable_names(data)[sizes.argmax()]}": {self.name} takes '
                f'up to {_MOST_BINS} levels, but it has {sizes.max():,}. Lower "max_levels".'
            )
        return max(self.n_bins + data.view.allow_missing, int(sizes.max()))

    def _level_costs(self, labelled: LabelledData) -> Array:
        """What is taken off each variable's score, since many levels gain more by chance."""
        sizes = Variables.of(labelled.dataset).sizes
        if not self.in_nats:
            return np.zeros(len(sizes))
        roots = np.sqrt(np.maximum(sizes, self.n_bins) - 1) - np.sqrt(self.n_bins - 1)
        return _LEVEL_COST * roots * np.sqrt((self._n_labels(labelled) - 1) / 2) / len(labelled.y)

    def _edges(self, data: Dataset, seed: int) -> Array:
        return binning.fit_edges(data, self.n_bins, seed, binning.quantile_edges)

    def _binned(self, labelled: LabelledData, seed: int) -> tuple[Dataset, Array]:
        """Each variable's bin numbers, and its `binning.first_bins`. One pass."""
        variables, data = Variables.of(labelled.dataset), CodedData.of(labelled).dataset
        between_levels = np.arange(self._most_bins(labelled) - 1) + 0.5
        edges = np.full((len(between_levels), len(variables)), np.inf)
        edges[: self.n_bins - 1] = self._edges(data, seed)
        if data.view.allow_missing:
            edges[self.n_bins - 1] = np.finfo(data.float_dtype).max
        edges[:, variables.is_category] = between_levels[:, None]
        return binning.binned(data, edges), binning.first_bins(data, edges)

    def _counts(self, labelled: LabelledData, bins: Dataset) -> Array:
        labels, n_labels = self._labels(labelled), self._n_labels(labelled)
        return binning.counts_by_label(bins, self._most_bins(labelled), labels, n_labels)

    def _bins_meta(self, labelled: LabelledData) -> Dataset:
        """A stand-in for the binned data, for planning."""
        data = CodedData.of(labelled).dataset
        return binning.binned(data, np.zeros((self._most_bins(labelled), data.shape[1])))

    def _plan_counting(self, labelled: LabelledData, n_labels: int) -> Access:
        bins, n_bins = self._bins_meta(labelled), self._most_bins(labelled)
        counting = access(bins, binning.counting_footprint(bins, n_bins, n_labels))
        return highest([binning.plan_edges(CodedData.of(labelled).dataset), counting])


class _Contingency(Binned):
    """The base of criteria that are a function of one contingency table."""

    def score_tables(self, counts: Array) -> Array:
        raise NotImplementedError

    def chance_std(self, counts: Array) -> float:
        """About the standard deviation of one table's score over shuffles of the labels."""
        n_rows = counts.sum()
        return np.sqrt(min(_degrees_of_freedom(counts), n_rows) / 2) / n_rows

    def row_weight(self, label_counts: Array) -> float:
        """About how much one row can add to a score."""
        return 1 / label_counts.sum()

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        bins, _ = self._binned(labelled, seed)
        scores = self.score_tables(self._counts(labelled, bins))
        return Ranking(scores, order=best_first(scores - self._level_costs(labelled)))

    def subset_scorer(self, labelled: LabelledData, seed: int, auto_size: bool) -> Criterion:
        (bins, first_bins), labels = self._binned(labelled, seed), self._labels(labelled)
        column_cost = 0.0
        if self.supervised and auto_size:
            # The best of p columns of noise gains about as much as log p rows do, so a column must
            # gain more than that (Foster and George's risk inflation criterion).
            column_cost = np.log(bins.shape[1]) * self.row_weight(np.bincount(labels))
        n_labels, most_bins = self._n_labels(labelled), self._most_bins(labelled)
        joint = _JointBins(
            self, labels, n_labels, first_bins, most_bins, self._level_costs(labelled)
        )
        return partial(_score_subsets, self._loader(labelled, bins), joint, column_cost)

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        counting = self._plan_counting(labelled, self._n_labels(labelled))
        if size == 1:
            return counting
        loading = self._loader(labelled, self._bins_meta(labelled)).plan(size)
        return highest([counting, loading])

    def _loader(self, labelled: LabelledData, bins: Dataset) -> ColumnLoader:
        n_rows, n_bins = bins.shape[0], self._most_bins(labelled)
        cell_bytes = 40 + 4 * n_bins + 24 * self._n_labels(labelled)

        def working_bytes(size: int) -> int:
            n_cells = min(n_rows, n_bins ** min(size, 32))
            return capacity().threads * (64 * n_rows + n_cells * cell_bytes)

        return ColumnLoader(StackedRows((bins,)), working_bytes, binning.BIN_DTYPE)


class Entropy(_Contingency, title="entropy"):
    """The joint entropy of the columns, in bins of equal width. It needs no target."""

    supervised = False

    def _edges(self, data: Dataset, seed: int) -> Array:
        # Bins of equal counts would give every continuous column the same entropy.
        return binning.fit_edges(data, self.n_bins, seed, binning.uniform_edges)

    def score_tables(self, counts: Array) -> Array:
        return entropy(counts.sum(axis=0), 1)


class ConditionalEntropy(_Contingency, title="conditional_entropy"):
    """The entropy of the target that the columns leave. Lower is better."""

    sign = -1
    in_nats = True

    def score_tables(self, counts: Array) -> Array:
        return mutual_information(counts) - entropy(_label_counts(counts), 0)


class MutualInformation(_Contingency, title="mutual_information"):
    """The information that the columns together give about the target, beyond chance."""

    in_nats = True

    def score_tables(self, counts: Array) -> Array:
        return mutual_information(counts)


class Consistency(_Contingency, title="consistency"):
    """The share of rows in the commonest class of the rows with their bins (Liu and Setiono).

    Classes weigh the same, and what chance adds to the share is taken off.
    """

    def score_tables(self, counts: Array) -> Array:
        label_counts = _label_counts(counts)
        shares = counts / np.maximum(label_counts, 1)[:, None, None]
        gain = shares.max(axis=0).sum(axis=1) - _expected_consistency(counts)
        return (1 + _positive_part(gain)) / np.count_nonzero(label_counts)

    def chance_std(self, counts: Array) -> float:
        return np.sqrt(self.row_weight(_label_counts(counts))) / 2

    def row_weight(self, label_counts: Array) -> float:
        present = label_counts[label_counts > 0]
        return float(np.mean(1 / present) / len(present))


def _expected_consistency(counts: Array) -> Array:
    """The sum over cells of the largest share of any class that each holds, for shuffled labels."""
    label_counts, cells = _label_counts(counts), counts.sum(axis=0)
    sizes, excess = _simulated_excess(tuple(label_counts[label_counts > 0].tolist()))
    interpolated = np.interp(np.log(np.maximum(cells, 1)), np.log(sizes), excess)
    return 1 + (interpolated * np.sqrt(cells * (label_counts.sum() - cells))).sum(axis=1)


@lru_cache(maxsize=8)
def _simulated_excess(label_counts: tuple[int, ...]) -> tuple[Array, Array]:
    """Sizes of cell, and how far the largest share of a class in one exceeds its share of all rows.

    The excess is divided by sqrt(size (rows - size)), which makes it smooth enough to interpolate.
    """
    counts, random = np.array(label_counts), np.random.default_rng(0)
    n_rows = counts.sum()
    small = np.rint(_SIZE_FACTOR ** np.arange(np.log(n_rows / 2) / np.log(_SIZE_FACTOR) + 1))
    small = np.minimum(small, n_rows // 2).astype(np.int64)
    sizes = np.unique([small, n_rows - small])
    expected = np.empty(len(sizes))
    for at, size in enumerate(sizes):
        shares = random.multivariate_hypergeometric(counts, size, _SHUFFLES) / counts
        largest, total = shares.max(axis=1), shares.sum(axis=1)
        # The total, whose mean is known, is a control variate.
        slope = np.cov(largest, total, ddof=0)[0, 1] / total.var() if np.ptp(total) > 1e-12 else 0
        expected[at] = largest.mean() - slope * (total.mean() - len(counts) * size / n_rows)
    expected[sizes == 1] = len(counts) / n_rows  # known exactly
    return sizes, (expected - sizes / n_rows) / np.sqrt(sizes * (n_rows - sizes))


@dataclass(frozen=True, eq=False)
class _JointBins:
    """Scores subsets by the cells that their columns' bins make together.

    Cells soon outnumber the rows, and the score then falls to that of chance. But coarser bins, or
    single columns, cannot hold more information than the subset does. So a subset with too many
    cells gets the highest score of any of those.
    """

    criterion: _Contingency
    labels: Array
    n_labels: int
    first_bins: Array
    most_bins: int
    level_costs: Array

    def score(self, loaded: LoadedColumns, family: SubsetFamily) -> Array:
        """Subsets x 2: each one's score, and its standard deviation by chance."""
        criterion, n_rows = self.criterion, len(self.labels)
        shared, own = (family.columns[positions].tolist() for positions in family.shared_and_own())
        results = np.full((len(own), 2), -np.inf)
        pending = list(range(len(own)))
        for n_bins in dict.fromkeys([self.most_bins, *_halvings(criterion.n_bins)]):
            shared_cells = self._split(np.zeros(n_rows, np.int32), loaded, shared, n_bins)
            too_fine = []
            for member in pending:
                counts = self._table(self._split(shared_cells, loaded, own[member], n_bins))
                score = criterion.score_tables(counts)[0]
                if score > results[member, 0]:
                    results[member] = score, criterion.chance_std(counts)
                if family.size > 1 and _ROWS_PER_DEGREE * _degrees_of_freedom(counts) > n_rows:
                    too_fine.append(member)
            if not too_fine:
                return results
            pending = too_fine

        @cache
        def score_alone(position: int) -> float:
            return criterion.score_tables(self._table(loaded.values[position]))[0]

        for member in pending:
            alone = [score_alone(position) for position in loaded.places(shared + own[member])]
            results[member, 0] = max(results[member, 0], np.mean(alone))
        return results

    def _split(self, cells: Array, loaded: LoadedColumns, columns: list[int], n_bins: int) -> Array:
        """Each row's cell, once `cells` are split by these columns, with `n_bins` bins each."""
        from dimpipe.selection.filter.binning_loops import merged_bins, split_cells

        for column, position in zip(columns, loaded.places(columns), strict=True):
            bins = loaded.values[position]
            if n_bins < self.most_bins:
                bins = merged_bins(bins, self.most_bins, self.first_bins[column], n_bins)
            cells = split_cells(cells, bins, n_bins)
        return cells

    def _table(self, cells: Array) -> Array:
        """The contingency table of each row's cell and label, as labels x 1 x cells."""
        pairs = cells.astype(np.intp) * self.n_labels + self.labels
        counts = np.bincount(pairs, minlength=(int(cells.max()) + 1) * self.n_labels)
        return counts.reshape(-1, self.n_labels).T[:, None]


def _score_subsets(
    loader: ColumnLoader, joint: _JointBins, column_cost: float, subsets: Sequence[Subset]
) -> Array:
    results = np.empty((len(subsets), 2))
    for loaded, served in loader.holding(subsets):
        batch = subsets[served.start : served.stop]
        families = list(subset_families(batch, _SUBSETS_PER_TASK, len(loaded.columns)))
        parts = map_tasks(_score_family, (joint, loaded), families, label="scoring subsets")
        del loaded  # free these columns before the next are loaded
        for family, part in zip(families, parts, strict=True):
            results[served.start + np.array(family.places)] = part
    scores, stds = results.T
    scores -= [column_cost * (len(subset) - 1) for subset in subsets]
    # A search takes scores by fold. These two have `scores` for their mean and `stds` for their
    # standard error.
    return np.column_stack([scores - stds, scores + stds])


def _score_family(shared: tuple[_JointBins, LoadedColumns], family: SubsetFamily) -> Array:
    joint, loaded = shared
    results = joint.score(loaded, family)
    results[:, 0] -= joint.level_costs[family.columns][family.members].sum(axis=1)
    return results


def _halvings(n_bins: int) -> list[int]:
    return [n_bins] if n_bins == 2 else [n_bins, *_halvings((n_bins + 1) // 2)]


def _label_counts(counts: Array) -> Array:
    return counts[:, 0].sum(axis=1)


def _degrees_of_freedom(counts: Array) -> int:
    return (counts.shape[0] - 1) * (counts.shape[2] - 1)


def _x_log_x(counts: Array) -> Array:
    return counts * np.log(np.maximum(counts, 1))


def _positive_part(gains: Array) -> Array:
    return np.where(gains > _ROUNDING, gains, 0)
