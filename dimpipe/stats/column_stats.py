"""The pass that counts each column's missing values, and finds its range and sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import stays_sparse


@dataclass(eq=False)
class ColumnStats:
    """Each array has an entry for each column. Missing values count only in `missing`."""

    missing: Array
    lowest: Array
    """NaN for a column with no values."""
    highest: Array
    total: Array
    unstored: Array
    """The number of zeros that sparse blocks leave out."""

    @classmethod
    def of(cls, block: Block) -> Self:
        values = block.values(FLOAT64)
        if isinstance(values, np.ndarray):
            gaps = np.isnan(values)
            lowest, highest = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
            total = np.where(gaps, 0, values).sum(axis=0)
            return cls(gaps.sum(axis=0), lowest, highest, total, np.zeros(len(total), np.intp))
        rows, width = values.shape
        gaps = np.isnan(values.data)
        unstored = rows - np.bincount(values.indices, minlength=width)
        lowest = np.where(unstored > 0, 0, np.nan)
        highest = lowest.copy()
        np.fmin.at(lowest, values.indices, values.data)
        np.fmax.at(highest, values.indices, values.data)
        total = np.bincount(values.indices, np.where(gaps, 0, values.data), width).astype(float)
        missing = np.bincount(values.indices[gaps], minlength=width)
        return cls(missing, lowest, highest, total, unstored)

    def __iadd__(self, other: Self) -> Self:
        self.missing += other.missing
        self.total += other.total
        self.unstored += other.unstored
        np.fmin(self.lowest, other.lowest, out=self.lowest)
        np.fmax(self.highest, other.highest, out=self.highest)
        return self


def column_stats_footprint(data: Dataset) -> Footprint:
    return Footprint(cell=18, summary=40 * data.shape[1], densifies=not stays_sparse(data))


def column_stats(data: Dataset) -> ColumnStats:
    footprint = column_stats_footprint(data)
    return reduce_blocks(data.allowing_missing(), ColumnStats.of, footprint, label="finding gaps")


def missing_counts(data: Dataset) -> Array:
    """Each column's count of NaN, quicker than by `column_stats`. Integers take no pass."""
    if data.dtype.kind != "f":
        return np.zeros(data.shape[1], np.intp)
    footprint = Footprint(cell=1, summary=8 * data.shape[1])
    return reduce_blocks(data.allowing_missing(), _missing, footprint, label="finding gaps")


def _missing(block: Block) -> Array:
    if not block.sparse:
        return np.count_nonzero(np.isnan(block.raw), axis=0)
    return np.bincount(block.raw.indices[np.isnan(block.raw.data)], minlength=block.shape[1])


def entries_where(block: Block, wanted: Callable[[Array, Array], Array]) -> tuple[Array, ...]:
    """The columns, values and multiplicities of the entries for which `wanted(columns, values)`.

    All the unstored zeros of a sparse column are one entry.
    """
    rows, width = block.shape
    if block.sparse:
        stored = replace(block, shift=None).values(FLOAT64)
        columns = np.concatenate([stored.indices, np.arange(width)])
        values = np.concatenate([stored.data, np.zeros(width)])
        if block.shift is not None:
            values -= (block.shift / (1 if block.scale is None else block.scale))[columns]
        zeros = rows - np.bincount(stored.indices, minlength=width)
        copies = np.concatenate([np.ones(stored.nnz), zeros])
    else:
        columns, values, copies = np.arange(width), block.dense(), np.ones(())
    mask = wanted(columns, values) & (copies > 0)
    return tuple(np.broadcast_to(part, mask.shape)[mask] for part in (columns, values, copies))
