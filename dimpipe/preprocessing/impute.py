"""The `impute` step, and the exact medians that it can fill gaps with."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import divisor
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.data.row_edits import Filling
from dimpipe.engine.access import access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import cheapest_access, stays_sparse
from dimpipe.params import doc
from dimpipe.stats.calls import are_calls, call_sums, filled_moments, has_sums
from dimpipe.stats.column_stats import (
    ColumnStats,
    column_stats,
    column_stats_footprint,
    entries_where,
)
from dimpipe.units import counted

_TYPICAL_MEDIAN_PASSES = 3
# The bins of a pass for medians: in all, and for each column.
_BINS_IN_ALL, _FEWEST_BINS, _MOST_BINS = 2**18, 8, 4096
# Sums of weights that differ by less than this share are equal but for rounding.
_TIE = 1e-12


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

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        strategy, width = self.checked().strategy, data.shape[1]
        output, passes = _filled(data, np.zeros(width)), 1
        if median := strategy == "median":
            reading, passes = access(data, _median_footprint(data)), 1 + _TYPICAL_MEDIAN_PASSES
        else:
            reading = cheapest_access(data, column_stats_footprint(data))
        if not median and are_calls(data):
            moments = filled_moments(1, np.zeros((4, width)), np.zeros(width))
            output, passes = replace(output, moments=moments), int(not has_sums(data))
        return StepPlan(
            f"gaps filled with the {strategy}",
            passes,
            reading,
            output,
            more_passes="typically" if median else "",
            model_bytes=16 * width,
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        median, rows = self.checked().strategy == "median", data.shape[0]
        if not median and are_calls(data):
            missing, _, total, _ = sums = call_sums(data)
            self._learn(rows, missing.astype(np.intp), total / divisor(rows - missing))
            moments = filled_moments(rows, sums, self.statistics_.astype(data.float_dtype))
            return replace(self._transform(data), moments=moments)
        found = column_stats(data)
        if median:
            middles = _medians(data.allowing_missing(), found)
        else:  # clipping keeps a constant column constant, whatever the rounding of its sum
            middles = np.clip(found.total / divisor(found.present), found.lowest, found.highest)
        self._learn(rows, found.missing, middles)
        return None

    def _learn(self, rows: int, missing: Array, middles: Array) -> None:
        parameters = self.checked()
        constant = (missing == rows) | (parameters.strategy == "constant")
        self.statistics_ = np.where(constant, parameters.fill_value, middles)
        self.n_missing_, self.n_samples_seen_ = missing, rows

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


def describe_gaps(missing: Array, fate: str = "filled") -> str:
    gaps, columns = int(missing.sum()), int(np.count_nonzero(missing))
    return f"{counted(gaps, 'missing value')} {fate}, in {counted(columns, 'column')}"


def _filled(data: Dataset, statistics: Array) -> Dataset:
    dtype, density = data.float_dtype, data.density if stays_sparse(data) else None
    row_bytes = round(data.shape[1] * (2 if density is None else 16 * density))
    fill = Filling(statistics, dtype)
    row_map = RowMap(
        fill, data.shape[1], dtype, density, row_bytes, statistics.nbytes, by_column=True
    )
    return data.allowing_missing().mapped(row_map, data.columns)


@dataclass(eq=False)
class _Histogram:
    """Each bin's count, and its least and greatest value, as columns x bins."""

    counts: Array
    least: Array
    greatest: Array

    def __iadd__(self, other: Self) -> Self:
        self.counts += other.counts
        np.minimum(self.least, other.least, out=self.least)
        np.maximum(self.greatest, other.greatest, out=self.greatest)
        return self


def _median_footprint(data: Dataset) -> Footprint:
    width = data.shape[1]
    cells = max(width * _bins(width), min(width * _MOST_BINS, _BINS_IN_ALL))
    return Footprint(cell=64, summary=24 * cells, densifies=not stays_sparse(data))


def _medians(data: Dataset, stats: ColumnStats) -> Array:
    """Each column's exact median, without holding any column; NaN for one with no values.

    Each pass counts a column's values in equal bins of an interval that holds its median, and keeps
    each bin's least and greatest value. The median's bin is the next interval.
    """
    counts = stats.present
    # The weight inside the interval that each middle value passes. They differ at an exact half.
    ranks = np.outer([1 - _TIE, 1 + _TIE], counts / 2)
    mostly_zero = stats.unstored > ranks[1]
    low, high = (np.where(mostly_zero, 0, end) for end in (stats.lowest, stats.highest))
    medians = np.where(counts > 0, low, np.nan)
    footprint = _median_footprint(data)
    pending = np.flatnonzero(low < high)
    while len(pending):
        summarize = partial(_histogram, low[pending], high[pending], _bins(len(pending)))
        bins = reduce_blocks(data.select_columns(pending), summarize, footprint, label="medians")
        totals, each = np.cumsum(bins.counts, axis=1), np.arange(len(pending))
        lower, upper = ((totals <= rank[:, None]).sum(axis=1) for rank in ranks[:, pending])
        ranks[:, pending] -= totals[each, lower] - bins.counts[each, lower]
        low[pending], high[pending] = bins.least[each, lower], bins.greatest[each, lower]
        # Middle values in different bins are the greatest of one bin and the least of the other.
        medians[pending] = high[pending] + (bins.least[each, upper] - high[pending]) / 2
        pending = pending[(lower == upper) & (low[pending] < high[pending])]
    return medians


def _bins(width: int) -> int:
    return min(max(_BINS_IN_ALL // width, _FEWEST_BINS), _MOST_BINS)


def _histogram(low: Array, high: Array, bins: int, block: Block) -> _Histogram:
    def inside(columns: Array, values: Array) -> Array:
        return (values >= low[columns]) & (values <= high[columns])

    columns, values, copies = entries_where(block, inside)
    share = (values - low[columns]) / np.minimum(high - low, np.finfo(float).max)[columns]
    cells = columns * bins + np.minimum(share * bins, bins - 1).astype(np.intp)
    least, greatest = np.full(len(low) * bins, np.inf), np.full(len(low) * bins, -np.inf)
    np.minimum.at(least, cells, values)
    np.maximum.at(greatest, cells, values)
    counts = np.bincount(cells, copies, len(least)).astype(float, copy=False)
    return _Histogram(*(part.reshape(-1, bins) for part in (counts, least, greatest)))
