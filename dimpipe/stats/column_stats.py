"""Passes that find a few numbers for each column, such as its gaps, range and sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, Matrix
from dimpipe.arrays.weights import entry_weights, weighted
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import cheapest_access, stays_sparse
from dimpipe.storage.source import Axis


@dataclass(eq=False)
class ColumnStats:
    """Each array has an entry for each column. Missing values count only in `missing`."""

    missing: Array
    lowest: Array
    """NaN for a column with no values."""
    highest: Array
    total: Array
    """Weighted, like the next two, if the rows are."""
    present: Array
    """The number of values."""
    unstored: Array
    """The number of zeros that sparse blocks leave out."""

    @classmethod
    def of(cls, block: Block) -> Self:
        values, weights = block.values(FLOAT64), block.weights
        rows, width = values.shape
        if isinstance(values, np.ndarray):
            gaps = np.isnan(values)
            missing, filled = gaps.sum(axis=0), np.where(gaps, 0, values)
            lowest, highest = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
            if weights is None:
                total, present = filled.sum(axis=0), (rows - missing).astype(float)
            else:
                total, present = weights @ filled, np.einsum("i,ij->j", weights, ~gaps)
            return cls(missing, lowest, highest, total, present, np.zeros(width))
        gaps, copies = np.isnan(values.data), entry_weights(values, weights)
        unstored = _unstored(values, weights, copies)
        lowest = np.where(unstored > 0, 0, np.nan)
        highest = lowest.copy()
        np.fmin.at(lowest, values.indices, values.data)
        np.fmax.at(highest, values.indices, values.data)
        terms = weighted(np.where(gaps, 0, values.data), copies)
        total = np.bincount(values.indices, terms, width).astype(float)
        missing = np.bincount(values.indices[gaps], minlength=width)
        present = (rows - missing).astype(float)
        if copies is not None:
            present = unstored + np.bincount(values.indices, copies * ~gaps, width)
        return cls(missing, lowest, highest, total, present, unstored)

    def __iadd__(self, other: Self) -> Self:
        self.missing += other.missing
        self.total += other.total
        self.present += other.present
        self.unstored += other.unstored
        np.fmin(self.lowest, other.lowest, out=self.lowest)
        np.fmax(self.highest, other.highest, out=self.highest)
        return self


def reduce_by_column(
    data: Dataset, summarize: Callable[[Block], Any], footprint: Footprint, *, label: str
) -> Array:
    """Numbers x columns, read as the layout allows. A block's summary converts to such an array."""
    if cheapest_access(data, footprint).axis is Axis.ROWS:
        return np.asarray(reduce_blocks(data, summarize, footprint, label=label))
    return by_columns(data, summarize, footprint, label)


def by_columns(
    data: Dataset, summarize: Callable[[Block], Any], footprint: Footprint, label: str
) -> Array:
    """As `reduce_by_column`, from blocks of whole columns."""
    of_columns = partial(_of_columns, summarize)
    pieces = reduce_blocks(data, of_columns, footprint, label=label, axis=Axis.COLUMNS)
    numbers = np.empty((len(pieces[0][1]), data.shape[1]))
    for columns, piece in pieces:
        numbers[:, columns] = piece
    return numbers


def _of_columns(summarize: Callable[[Block], Any], block: Block) -> list[tuple[Any, Array]]:
    return [(block.columns, np.asarray(summarize(block)))]


def column_stats_footprint(data: Dataset) -> Footprint:
    cell = 18 if data.weights is None else 34
    return Footprint(cell=cell, summary=48 * data.shape[1], densifies=not stays_sparse(data))


def column_stats(data: Dataset) -> ColumnStats:
    data, footprint, label = data.allowing_missing(), column_stats_footprint(data), "finding gaps"
    if cheapest_access(data, footprint).axis is Axis.ROWS:
        return reduce_blocks(data, ColumnStats.of, footprint, label=label)
    missing, *others = by_columns(data, _stacked_stats, footprint, label)
    return ColumnStats(missing.astype(np.intp), *others)


def _stacked_stats(block: Block) -> Array:
    return np.stack(list(vars(ColumnStats.of(block)).values()))


def count_gaps(data: Dataset, used: Array) -> tuple[Array, int]:
    """Among the columns in a mask: each one's count of NaN, and the rows that lack over half.

    It is quicker than `column_stats`, and integers take no pass.
    """
    (rows, width), half = data.shape, np.count_nonzero(used) / 2
    counts = np.zeros(width, np.intp)
    if data.dtype.kind != "f" or not half:
        return counts, 0
    data, label = data.select_columns(np.flatnonzero(used)).allowing_missing(), "finding gaps"
    footprint = Footprint(cell=2, line=16, summary=8 * (width + min(rows, width)))
    if rows > width or cheapest_access(data, footprint).axis is Axis.ROWS:
        found = reduce_blocks(data, partial(_gaps_in_rows, half), footprint, label=label)
        counts[used] = found[:-1]
        return counts, int(found[-1])
    gaps = reduce_blocks(data, _Gaps.of, footprint, label=label, axis=Axis.COLUMNS)
    columns, in_columns = map(np.concatenate, zip(*gaps.pieces, strict=True))
    counts[np.flatnonzero(used)[columns]] = in_columns
    return counts, int(np.count_nonzero(gaps.in_rows > half))


def _gaps(block: Block) -> tuple[Array, Array]:
    """The count of NaN in each row, and in each column."""
    raw = block.raw
    if block.sparse:
        gaps = np.isnan(raw.data)
        in_rows = np.diff(np.searchsorted(np.flatnonzero(gaps), raw.indptr))
        return in_rows, np.bincount(raw.indices[gaps], minlength=block.shape[1])
    gaps = np.isnan(raw)
    return count_marks(gaps, axis=1), count_marks(gaps, axis=0)


def _gaps_in_rows(half: float, block: Block) -> Array:
    in_rows, in_columns = _gaps(block)
    return np.append(in_columns, np.count_nonzero(in_rows > half))


@dataclass(eq=False)
class _Gaps:
    """Of blocks of whole columns: each row's count, and each block's columns with theirs."""

    in_rows: Array
    pieces: list[tuple[Array | slice, Array]]

    @classmethod
    def of(cls, block: Block) -> Self:
        in_rows, in_columns = _gaps(block)
        return cls(in_rows, [(block.columns, in_columns)])

    def __iadd__(self, other: Self) -> Self:
        self.in_rows += other.in_rows
        self.pieces += other.pieces
        return self


def count_marks(mask: Array, axis: int) -> Array:
    """As `count_nonzero`, but quicker, by adding bytes into the narrowest type that will do."""
    narrowest = np.min_scalar_type(mask.shape[axis])
    return np.asarray(np.add.reduce(mask.view(np.uint8), axis, narrowest), np.intp)


def entries_where(block: Block, wanted: Callable[[Array, Array], Array]) -> tuple[Array, ...]:
    """The columns, values and weights of the entries for which `wanted(columns, values)`.

    All the unstored zeros of a sparse column are one entry.
    """
    width, weights = block.shape[1], block.weights
    if block.sparse:
        stored = replace(block, shift=None).values(FLOAT64)
        columns = np.concatenate([stored.indices, np.arange(width)])
        values = np.concatenate([stored.data, np.zeros(width)])
        if block.shift is not None:
            values -= (block.shift / (1 if block.scale is None else block.scale))[columns]
        each = entry_weights(stored, weights)
        zeros = _unstored(stored, weights, each)
        copies = np.concatenate([np.ones(stored.nnz) if each is None else each, zeros])
    else:
        columns, values = np.arange(width), block.dense()
        copies = np.ones(()) if weights is None else weights[:, None]
    mask = wanted(columns, values) & (copies > 0)
    return tuple(np.broadcast_to(part, mask.shape)[mask] for part in (columns, values, copies))


def _unstored(values: Matrix, weights: Array | None, of_entries: Array | None) -> Array:
    """The weight of each CSR column's unstored zeros: exactly 0 if it has none."""
    rows, width = values.shape
    zeros = rows - np.bincount(values.indices, minlength=width)
    if weights is None:
        return zeros.astype(float)
    left = weights.sum() - np.bincount(values.indices, of_entries, width)
    return np.where(zeros > 0, np.maximum(left, weights.min()), 0)
