"""Exact medians of columns with gaps, in a few passes and without holding any column.

Each pass counts a column's values in equal bins of an interval that holds its median, and keeps
each bin's least and greatest value. The median's bin is the next interval.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import stays_sparse
from dimpipe.stats.column_stats import ColumnStats, entries_of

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
