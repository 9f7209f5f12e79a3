"""Moments of each group of rows, such as a class in a fold, from one pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType, Matrix, Workspace, row_range
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import about, as_dense, squared_lengths
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.arrays.weights import root_weighted, total_weight, weights_at
from dimpipe.data.block import Block
from dimpipe.engine.access import Access
from dimpipe.engine.memory import Footprint
from dimpipe.errors import BudgetError
from dimpipe.stats.columns import StackedRows, gather_columns, gather_sparse, holding_footprint
from dimpipe.stats.moments import check_magnitudes
from dimpipe.storage.labels import mapped_labels

# Up to this many groups in a block are centred one by one, which needs no temporary arrays.
_FEW_GROUPS = 8
# So are groups of this mean size, beside which a call costs little.
_LARGE_GROUP_CELLS = 2**14
# Rows are sorted and centred in bands of columns of this size, which stay in the cache.
_CACHED_CELLS = 2**17


@dataclass(frozen=True, eq=False)
class HeldRows:
    """Rows kept in place of their larger scatter matrices, which `select` computes on demand."""

    count: Array
    mean: Array
    pools: list[Matrix]
    """For each scatter matrix, columns x rows, centred by group (only partly so if CSR) and
    multiplied by the roots of their weights.
    """
    remaining_mean: Array
    """The part of each group's mean that CSR rows still hold, times the root of its count, as
    scatter matrices x their groups x columns. Dense rows have no groups here.
    """

    def select(self, columns: Array) -> Moments:
        """The moments of some of the columns."""
        chosen = (rows[columns] for rows in self.pools)
        scatter = np.array([as_dense(rows @ rows.T) for rows in chosen])
        if (remaining := self.remaining_mean[..., columns]).size:
            scatter -= remaining.mT @ remaining
        return Moments(self.count, self.mean[:, columns], scatter)

    @property
    def squares(self) -> Array:
        """The diagonal of each scatter matrix."""
        squares = np.array([squared_lengths(rows) for rows in self.pools])
        return squares - (self.remaining_mean**2).sum(axis=1)

    def scatter_row(self, column: int) -> Array:
        """One row of each scatter matrix."""
        found = np.array([rows @ as_dense(rows[[column]])[0] for rows in self.pools])
        return found - (self.remaining_mean[..., column, None] * self.remaining_mean).sum(axis=1)


GroupMoments = Moments | HeldRows


@dataclass(frozen=True, eq=False)
class Grouping:
    """Rows, the group of each, and which of their moments are wanted."""

    rows: StackedRows
    group: Array
    """Each row's group, from 0 to `groups`. Like `response`, it may be lazy."""
    groups: int
    diagonal: bool = False
    """Whether the diagonals of the scatter matrices are enough."""
    response: Array | None = None
    """Further columns, such as a target, to put after those of `rows`."""
    working: int = 0
    """Bytes that the caller needs for its algebra on the moments."""
    pool: int = 1
    """Only the sum of the scatter matrices of this many consecutive groups is wanted."""
    numba: bool = False
    """Whether the caller's algebra runs compiled loops."""
    precision: DType = FLOAT64
    """The type in which `full_moments` forms a block's products, where it can hold them."""

    @property
    def width(self) -> int:
        return self.rows.shape[1] + (0 if self.response is None else self.response.shape[1])

    def moments(self) -> GroupMoments:
        """The moments, or the rows themselves if those are smaller or are all that fits."""
        _, holds_rows = self._choice
        return self._held_rows() if holds_rows else self.full_moments()

    def full_moments(self) -> Moments:
        """The moments of every column, even if the rows would be smaller."""
        if self.diagonal:
            summarize = partial(_diagonals, self.group, self.groups)
        else:
            summarize = partial(
                _scatters, self.group, self.groups, self.pool, self.response, self.precision
            )
        # It is cheaper to shift and scale the moments once than every block.
        rescale_after = len(self.rows.parts) == 1 and self.response is None
        rows = self.rows.unscaled() if rescale_after else self.rows
        moments = rows.reduce(summarize, self.moments_footprint, "moments by group")
        view = self.rows.parts[0].view
        if rescale_after:
            moments = moments.rescaled(view.shift, None)
        self._check_range(moments)
        return moments.rescaled(None, view.scale, copy=False) if rescale_after else moments

    def _check_range(self, moments: Moments) -> None:
        width = self.rows.shape[1]
        means = np.abs(moments.mean[:, :width]).max(axis=0)
        spreads = np.sqrt(moments.squares[:, :width].max(axis=0) / moments.count.sum())
        check_magnitudes(self.rows.parts[0], means + spreads)

    def _held_rows(self) -> HeldRows:
        labels = self.group[:]
        order = np.argsort(labels, kind="stable")
        sizes, width = np.bincount(labels, minlength=self.groups), self.rows.shape[1]
        weights = weights_at(self.rows.weights(), order)
        response = np.empty((len(order), 0)) if self.response is None else self.response[order]
        means, remaining = np.zeros((self.groups, self.width)), np.zeros(0)
        if self.rows.sparse:
            rows, shift = gather_sparse(self.rows)
            rows = [rows[order], scipy.sparse.csr_array(response, dtype=float)]
            joined = scipy.sparse.hstack(rows, "csr")
            values, means, remaining = _partly_centered(joined, sizes, weights)
            means[:, :width] -= shift
        else:
            values = gather_columns(self.rows, spare=response.shape[1])
            values[width:] = response.T[:, np.argsort(order)]
            step = max(_CACHED_CELLS // len(order), 1)
            for band in (slice(start, start + step) for start in range(0, self.width, step)):
                values[band] = values[band].take(order, axis=1)
                for group, span in _spans(sizes):
                    origin, offset = _center(values[band, span].T, weights_at(weights, span))
                    means[group, band] = origin + offset
            values = root_weighted(values.T, weights).T
        ends = np.cumsum([0, *sizes])[:: self.pool]
        pools = [values[:, start:stop] for start, stop in pairwise(ends)]
        counts = np.bincount(labels[order], weights, self.groups).astype(float)
        return HeldRows(counts, means, pools, remaining.reshape(len(pools), -1, self.width))

    def plan(self) -> Access:
        """How `moments` will read the rows."""
        reading, _ = self._choice
        return reading

    def plan_full_moments(self) -> Access:
        return self.rows.access(self.moments_footprint)

    @property
    def outweighs_rows(self) -> bool:
        """Whether the moments are larger than the rows."""
        return not self.diagonal and self.moments_footprint.summary > self._rows_bytes

    @property
    def kept_bytes(self) -> int:
        """The size of what `moments` returns."""
        _, holds_rows = self._choice
        return self._rows_bytes if holds_rows else self.moments_footprint.summary

    @cached_property
    def _choice(self) -> tuple[Access, bool]:
        """How to read the rows, and whether to hold them in place of their moments."""
        if self.diagonal:
            return self.plan_full_moments(), False
        refusals = []
        if not self.outweighs_rows:
            try:
                return self.plan_full_moments(), False
            except BudgetError as refusal:
                refusals.append(refusal)
        work = f"the moments of {self.width:,} columns"
        try:
            return self.rows.room_for(self._rows_footprint, work), True
        except BudgetError as other:
            raise min([*refusals, other], key=lambda error: error.needed) from None

    @property
    def moments_footprint(self) -> Footprint:
        scatter_rows = self.groups if self.diagonal else self.groups // self.pool * self.width
        summary = 8 * self.width * (scatter_rows + 3 * self.groups)
        return Footprint(
            cell=24 if self.rows.sparse else 3 * self.precision.itemsize,
            line=24 + 16 * (self.width - self.rows.shape[1]),
            summary=summary,
            held=self.group.nbytes,
            finish=summary + self.working,
            densifies=not self.diagonal or len(self.rows.parts) > 1,
            numba=self.numba,
        )

    @property
    def _rows_footprint(self) -> Footprint:
        height, width = self.rows.shape
        footprint = holding_footprint(self.rows, self.working)
        more = 24 * height * (self.width - width + 1) + 32 * self.groups * self.width
        return replace(footprint, held=footprint.held + more, numba=self.numba)

    @property
    def _rows_bytes(self) -> int:
        # The footprint counts the rows twice: as they are read, and sorted by group.
        return self._rows_footprint.held // 2


def as_column(values: Any) -> Any:
    """A vector as a `response`."""
    return mapped_labels(partial(np.expand_dims, axis=1), values)


def _empty_moments(
    labels: Array, weights: Array | None, groups: int, scatter_shape: tuple[int, ...]
) -> tuple[Moments, Array]:
    """Moments whose means and scatter are yet to be filled in, and each group's number of rows."""
    sizes = np.bincount(labels, minlength=groups)
    counts = sizes.astype(float) if weights is None else np.bincount(labels, weights, groups)
    return Moments(counts, np.zeros((groups, scatter_shape[-1])), np.zeros(scatter_shape)), sizes


def _diagonals(group: Array, groups: int, block: Block) -> Moments:
    labels, values = group[block.rows], _values(block)
    order = labels.argsort(stable=True)
    moments, sizes = _empty_moments(labels, block.weights, groups, (groups, block.shape[1]))
    for number, span in _spans(sizes):
        weights = weights_at(block.weights, order[span])
        own = Moments.of_columns(values[order[span]], block.workspace, weights)
        moments.origin[number], moments.offset[number] = own.origin, own.offset
        moments.scatter[number] = own.squares
    return moments


def _scatters(
    group: Array, groups: int, pool: int, response: Array | None, precision: DType, block: Block
) -> Moments:
    labels = group[block.rows]
    values = block.dense() if block.sparse else _values(block)
    order, features = labels.argsort(stable=True), block.shape[1]
    width = features + (0 if response is None else response.shape[1])
    moments, sizes = _empty_moments(labels, block.weights, groups, (groups // pool, width, width))
    sizes = sizes.reshape(-1, pool)
    for number, span in _spans(sizes.sum(axis=1)):
        members = order[span]
        rows = block.workspace.array("grouped", (len(members), width), precision)
        if response is None and values.dtype == precision and values.flags.c_contiguous:
            values.take(members, axis=0, out=rows, mode="clip")  # which needs no temporary
        else:
            rows[:, :features] = values[members]
        if response is not None:
            rows[:, features:] = response[block.rows][members]
        present, weights = np.flatnonzero(sizes[number]), weights_at(block.weights, members)
        origins, offsets = _center_groups(rows, sizes[number, present], weights)
        rows = root_weighted(rows, weights)
        moments.origin[number * pool + present] = origins
        moments.offset[number * pool + present] = offsets
        with np.errstate(over="ignore", invalid="ignore"):
            np.matmul(rows.T, rows, out=moments.scatter[number])
        if precision == FLOAT32:
            squares = moments.squares[number]
            if not squares_suit_float32(squares) or rows[:, squares == 0].any():
                return _scatters(group, groups, pool, response, FLOAT64, block)
    return moments


def _values(block: Block) -> Matrix:
    """The block's values, without a copy unless it has a shift or scale to apply."""
    return block.raw if block.shift is None and block.scale is None else block.dense()


def _spans(counts: Array) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, with its slice of the rows once they are sorted by group."""
    ends = [0, *np.cumsum(counts).astype(int).tolist()]
    for group in np.flatnonzero(counts).tolist():
        yield group, slice(ends[group], ends[group + 1])


def _center(rows: Array, weights: Array | None) -> tuple[Array, Array]:
    """Centre rows in place. Returns their mean as origin and offset: exact for a constant."""
    origin = rows[0].copy()
    rows -= origin
    factors = np.ones(len(rows)) if weights is None else weights
    offset = np.dot(factors.astype(rows.dtype, copy=False), rows)
    offset /= total_weight(weights, len(rows))
    rows -= offset
    return origin, offset


def _center_groups(rows: Array, counts: Array, weights: Array | None) -> tuple[Array, Array]:
    """Centre in place consecutive groups of so many rows. Returns their origins and offsets."""
    starts = np.cumsum(counts) - counts
    if len(counts) <= max(_FEW_GROUPS, rows.size // _LARGE_GROUP_CELLS):
        each = (_center(rows[span], weights_at(weights, span)) for _, span in _spans(counts))
        origins, offsets = zip(*each, strict=True)
        return np.array(origins), np.array(offsets)
    origin = rows[starts]
    rows -= origin.repeat(counts, axis=0)
    indptr = np.append(starts, len(rows))
    factors = np.ones(len(rows)) if weights is None else weights
    membership = scipy.sparse.csr_array((factors, np.arange(len(rows)), indptr))
    offset = membership @ rows / np.add.reduceat(factors, starts)[:, None]
    rows -= offset.repeat(counts, axis=0)
    return origin, offset


def _partly_centered(
    rows: Matrix, counts: Array, weights: Array | None
) -> tuple[Matrix, Array, Array]:
    """From CSR rows sorted by group: columns x rows, the means, and `HeldRows.remaining_mean`.

    A column that is mostly zero in a group is not centred there. It stays sparse, and its mean is
    too small to cost any digits when it is taken out of the scatter instead.
    """
    parts = []
    means = np.zeros((len(counts), rows.shape[1]))
    remaining = np.zeros(means.shape)
    for group, span in _spans(counts):
        own = row_range(rows, span.start, span.stop)
        moments = Moments.of_columns(own, Workspace(), weights_at(weights, span))
        means[group] = mean = moments.mean
        mostly_filled = 2 * np.bincount(own.indices, minlength=len(mean)) > counts[group]
        parts.append(about(own, np.where(mostly_filled, mean, 0)))
        remaining[group] = np.where(mostly_filled, 0, np.sqrt(moments.count) * mean)
    centered = root_weighted(scipy.sparse.vstack(parts, "csr"), weights)
    return centered.T.tocsr(), means, remaining
