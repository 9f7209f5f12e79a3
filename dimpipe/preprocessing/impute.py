"""The `impute` step, and the exact medians that it can fill gaps with."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import stays_sparse
from dimpipe.params import doc
from dimpipe.preprocessing.rowwise import edited_rows
from dimpipe.stats.column_stats import ColumnStats, column_stats, column_stats_footprint, entries_of
from dimpipe.units import counted


class Impute(Step):
    """Fill each missing value with its column's mean or median, or with a constant.

    One pass; the median is exact, and takes about three more. Put it first: other steps refuse
    missing values.
    """

    name = "impute"
    role = Role.PREPARES
    takes_missing = True
    dimensions = {"statistics": ("feature",), "n_missing": ("feature",)}

    strategy: Annotated[Literal["mean", "median", "constant"], doc("What fills a gap.")] = "mean"
    fill_value: Annotated[
        float, doc("The constant. It also fills a column that has no values at all.")
    ] = 0.0

    def plan(self, data: Dataset) -> StepPlan:
        strategy, width = self.checked().strategy, data.shape[1]
        median = strategy == "median"
        return StepPlan(
            f"gaps filled with the {strategy}",
            passes=1 + median * TYPICAL_PASSES,
            access=access(data, median_footprint(data) if median else column_stats_footprint(data)),
            output=_filled(data, np.zeros(width)),
            more_passes="typically" * median,
            model_bytes=16 * width,
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        parameters, found = self.checked(), column_stats(data)
        counts = data.shape[0] - found.missing
        if parameters.strategy == "median":
            middles = medians(data.allowing_missing(), found)
        else:  # clipping keeps a constant column constant, whatever the rounding of its sum
            middles = np.clip(found.total / np.maximum(counts, 1), found.lowest, found.highest)
        constant = (counts == 0) | (parameters.strategy == "constant")
        self.statistics_ = np.where(constant, parameters.fill_value, middles)
        self.n_missing_, self.n_samples_seen_ = found.missing, data.shape[0]

    def _transform(self, data: Dataset) -> Dataset:
        return _filled(data, self.statistics_)

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def findings(self) -> list[str]:
        return [describe_gaps(self.n_missing_)]

    def notices(self) -> list[str]:
        if empty := int(np.count_nonzero(self.n_missing_ == self.n_samples_seen_)):
            return [f"{counted(empty, 'column')} had no values, and became constant."]
        return []


def describe_gaps(missing: Array) -> str:
    gaps, columns = int(missing.sum()), int(np.count_nonzero(missing))
    return f"{counted(gaps, 'missing value')} filled, in {counted(columns, 'column')}"


def _filled(data: Dataset, statistics: Array) -> Dataset:
    return edited_rows(data.allowing_missing(), partial(_fill, statistics), statistics.nbytes)


def _fill(statistics: Array, values: Matrix) -> None:
    if isinstance(values, np.ndarray):
        np.copyto(values, statistics, where=np.isnan(values))
    else:
        gaps = np.isnan(values.data)
        values.data[gaps] = statistics[values.indices[gaps]]


TYPICAL_PASSES = 3
_BINS_IN_ALL, _FEWEST_BINS, _MOST_BINS = 2**18, 8, 4096
_LARGEST = np.finfo(float).max


@dataclass(eq=False)
class _Histogram:
    """Each array has a row for each column, and a column for each bin."""

    counts: Array
    least: Array
    greatest: Array

    def __iadd__(self, other: Self) -> Self:
        self.counts += other.counts
        np.minimum(self.least, other.least, out=self.least)
        np.maximum(self.greatest, other.greatest, out=self.greatest)
        return self


def median_footprint(data: Dataset) -> Footprint:
    width = data.shape[1]
    cells = max(width * _bins(width), min(width * _MOST_BINS, _BINS_IN_ALL))
    return Footprint(cell=64, summary=24 * cells, densifies=not stays_sparse(data))


def medians(data: Dataset, census: ColumnStats) -> Array:
    """NaN for a column with no values."""
    counts = data.shape[0] - census.missing
    mostly_zero = 2 * census.unstored > counts
    low, high = (np.where(mostly_zero, 0, end) for end in (census.lowest, census.highest))
    # Of the two middle values, among those in the interval. With an odd count they are one.
    ranks = np.stack([(counts - 1) // 2, counts // 2])
    found = np.where(counts > 0, low, np.nan)
    footprint = median_footprint(data)
    open_ = np.flatnonzero(low < high)
    while len(open_):
        summarize = partial(_histogram, low[open_], high[open_], _bins(len(open_)))
        tally = reduce_blocks(data.select_columns(open_), summarize, footprint, label="medians")
        totals, each = np.cumsum(tally.counts, axis=1), np.arange(len(open_))
        lower, upper = ((totals <= rank[:, None]).sum(axis=1) for rank in ranks[:, open_])
        ranks[:, open_] -= totals[each, lower] - tally.counts[each, lower]
        low[open_], high[open_] = tally.least[each, lower], tally.greatest[each, lower]
        # In different bins, the middle values are the end of one and the start of the other.
        found[open_] = high[open_] + (tally.least[each, upper] - high[open_]) / 2
        open_ = open_[(lower == upper) & (low[open_] < high[open_])]
    return found


def _bins(width: int) -> int:
    return min(max(_BINS_IN_ALL // width, _FEWEST_BINS), _MOST_BINS)


def _histogram(low: Array, high: Array, bins: int, block: Block) -> _Histogram:
    columns, values, copies = entries_of(block)
    inside = (values >= low[columns]) & (values <= high[columns]) & (copies > 0)
    columns, values, copies = (
        np.broadcast_to(part, inside.shape)[inside] for part in (columns, values, copies)
    )
    share = (values - low[columns]) / np.minimum(high - low, _LARGEST)[columns]
    cells = columns * bins + np.minimum(share * bins, bins - 1).astype(np.intp)
    least, greatest = np.full(len(low) * bins, np.inf), np.full(len(low) * bins, -np.inf)
    np.minimum.at(least, cells, values)
    np.maximum.at(greatest, cells, values)
    counts = np.bincount(cells, copies, len(least)).astype(np.int64)
    return _Histogram(*(part.reshape(-1, bins) for part in (counts, least, greatest)))
