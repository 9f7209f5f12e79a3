"""Moments of each group of rows, such as a class in a fold, from one pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import FLOAT64, Array, Matrix, Workspace, row_range
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import about, as_dense
from dimpipe.data.block import Block
from dimpipe.engine.access import Access
from dimpipe.engine.memory import Footprint
from dimpipe.errors import BudgetError
from dimpipe.stats.columns import StackedRows, gather_columns, gather_sparse, holding_footprint
from dimpipe.stats.moments import finite
from dimpipe.stats.stack import Stack, add_scatter

# Up to this many in a block are centred one by one, which needs no temporary arrays.
_FEW_GROUPS = 8


@dataclass(frozen=True, eq=False)
class Scatters:
    """The moments themselves."""

    stack: Stack

    @property
    def counts(self) -> Array:
        return self.stack.counts

    def of_columns(self, columns: Array) -> Stack:
        scatter = self.stack.scatter
        chosen = scatter[:, columns[:, None], columns] if scatter.ndim == 3 else scatter[:, columns]
        return Stack(self.counts, self.stack.means[:, columns], chosen)


@dataclass(frozen=True, eq=False)
class HeldRows:
    """Rows that are smaller than their moments, which are found as they are asked for."""

    counts: Array
    means: Array
    pools: list[Matrix]
    """Columns x rows, dense or CSR, with all or part of each group's mean taken out."""
    left: Array | None = None
    """The part that CSR still holds, times the root of the group's count."""

    def of_columns(self, columns: Array) -> Stack:
        scatter = np.array([as_dense((own := rows[columns]) @ own.T) for rows in self.pools])
        if self.left is not None:
            left = self.left[:, columns].reshape(len(scatter), -1, len(columns))
            scatter -= left.mT @ left
        return Stack(self.counts, self.means[:, columns], scatter)


GroupMoments = Scatters | HeldRows


@dataclass(frozen=True, eq=False)
class Grouping:
    """Rows with their groups, and what is wanted of them."""

    rows: StackedRows
    group: Array
    """Each row's, from 0 to `groups`."""
    groups: int
    diagonal: bool = False
    response: Array | None = None
    """Rows x more columns, which go after the others."""
    working: int = 0
    """Memory for what is done with the moments."""
    pool: int = 1
    """For each run of this many groups, only the sum of their scatter matrices is wanted."""

    @property
    def width(self) -> int:
        return self.rows.shape[1] + (0 if self.response is None else self.response.shape[1])

    @property
    def outweighs_rows(self) -> bool:
        """Whether the moments are larger than the rows."""
        return not self.diagonal and self._summing.summary > self._holding.held // 2

    @property
    def kept_bytes(self) -> int:
        return self._holding.held // 2 if self._way[1] else self._summing.summary

    def plan_stack(self) -> Access:
        return self.rows.access(self._summing)

    def plan(self) -> Access:
        return self._way[0]

    def moments(self) -> GroupMoments:
        return self._held_rows() if self._way[1] else Scatters(self.stack())

    def stack(self) -> Stack:
        """Of every column, whether or not the rows would be smaller."""
        # Moments take a shift and scale as a whole more cheaply than blocks do one by one.
        alike = len(self.rows.parts) == 1 and self.response is None
        rows, view = self.rows.unscaled() if alike else self.rows, self.rows.parts[0].view
        summarize = partial(_diagonals, self.group, self.groups)
        if not self.diagonal:
            summarize = partial(_scatters, self.group, self.groups, self.pool, self.response)
        found = rows.reduce(summarize, self._summing, "moments by group")
        if alike and view.shift is not None:
            found.origins -= view.shift
        stack = Stack(found.counts, found.origins + found.offsets, found.scatter)
        self._check(stack.means, stack.squares)
        if alike and view.scale is not None:
            found.scatter /= view.scale
            found.scatter /= view.scale if self.diagonal else view.scale[:, None]
            return replace(stack, means=stack.means / view.scale)
        return stack

    @cached_property
    def _way(self) -> tuple[Access, bool]:
        """How to read, and whether to hold the rows."""
        if self.diagonal:
            return self.plan_stack(), False
        refusals = []
        if not self.outweighs_rows:
            try:
                return self.plan_stack(), False
            except BudgetError as refusal:
                refusals.append(refusal)
        try:
            return self.rows.room_for(self._holding, f"the moments of {self.width:,} columns"), True
        except BudgetError as other:
            raise min([*refusals, other], key=lambda error: error.needed) from None

    @property
    def _summing(self) -> Footprint:
        scatters = self.groups if self.diagonal else self.groups // self.pool * self.width
        summary = 8 * self.width * (scatters + 3 * self.groups)
        dense = not (self.diagonal and len(self.rows.parts) == 1)
        line, finish = 24 + 16 * (self.width - self.rows.shape[1]), summary + self.working
        return Footprint(24, line, summary, self.group.nbytes, finish=finish, densifies=dense)

    @property
    def _holding(self) -> Footprint:
        height, width = self.rows.shape
        footprint = holding_footprint(self.rows, self.working)
        more = 24 * height * (self.width - width + 1) + 32 * self.groups * self.width
        return replace(footprint, held=footprint.held + more)

    def _held_rows(self) -> HeldRows:
        order = np.argsort(self.group, kind="stable")
        counts, width = np.bincount(self.group, minlength=self.groups), self.rows.shape[1]
        response = np.empty((len(order), 0)) if self.response is None else self.response[order]
        means, left = np.zeros((self.groups, self.width)), None
        if self.rows.sparse:
            rows, shift = gather_sparse(self.rows)
            rows = [rows[order], scipy.sparse.csr_array(response, dtype=float)]
            values, left = _partly_centred(scipy.sparse.hstack(rows, "csr"), counts, means)
            means[:, :width] -= shift
        else:
            values = np.empty((self.width, len(order)))
            gather_columns(self.rows).take(order, axis=1, out=values[:width], mode="clip")
            values[width:] = response.T
            for group, span in _runs(counts):
                means[group] = np.add(*_centre(values[:, span].T))
        ends = np.cumsum([0, *counts])[:: self.pool]
        pools = [values[:, start:stop] for start, stop in pairwise(ends)]
        return HeldRows(counts.astype(float), means, pools, left)

    def _check(self, means: Array, squares: Array) -> None:
        """Refuse columns whose squares overflow or underflow."""
        width = self.rows.shape[1]
        largest, squares = np.abs(means[:, :width]).max(axis=0), squares[:, :width].max(axis=0)
        magnitude = largest + np.sqrt(squares)
        finite(self.rows.parts[0], Moments(1, largest, largest * 0, squares, magnitude=magnitude))


@dataclass(eq=False)
class _Summary:
    """Merges as `Moments` do, for all the groups at once."""

    counts: Array
    origins: Array
    offsets: Array
    scatter: Array

    @classmethod
    def of(cls, labels: Array, groups: int, scatter: tuple[int, ...]) -> Self:
        counts = np.bincount(labels, minlength=groups).astype(float)
        means = (groups, scatter[-1])
        return cls(counts, np.zeros(means), np.zeros(means), np.zeros(scatter))

    def __iadd__(self, other: Self) -> Self:
        new = self.counts == 0
        self.origins[new] = other.origins[new]
        gaps = other.origins - self.origins
        gaps += other.offsets - self.offsets
        shares = other.counts / np.maximum(self.counts + other.counts, 1)
        self.offsets += gaps * shares[:, None]
        gaps *= np.sqrt(self.counts * shares)[:, None]
        self.scatter += other.scatter
        add_scatter(self.scatter, gaps.reshape(len(self.scatter), -1, gaps.shape[1]))
        self.counts += other.counts
        return self


def _runs(counts: Array) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, and where they are once all are in the order of their groups."""
    ends = [0, *np.cumsum(counts).astype(int).tolist()]
    return ((at, slice(ends[at], ends[at + 1])) for at in np.flatnonzero(counts).tolist())


def _centre(rows: Array) -> tuple[Array, Array]:
    """In place. The mean is returned in two terms, so that a constant column's is exact."""
    origin = rows[0].copy()
    rows -= origin
    offset = np.dot(np.ones(len(rows)), rows) / len(rows)
    rows -= offset
    return origin, offset


def _centre_each(rows: Array, counts: Array) -> tuple[Array, Array]:
    """The same for each run of so many rows."""
    starts = np.cumsum(counts) - counts
    if len(counts) <= _FEW_GROUPS:
        origins, offsets = zip(*map(_centre, np.split(rows, starts[1:])), strict=True)
        return np.array(origins), np.array(offsets)
    origin = rows[starts]
    rows -= origin.repeat(counts, axis=0)
    runs = np.ones(len(rows)), np.arange(len(rows)), np.append(starts, len(rows))
    offset = scipy.sparse.csr_array(runs) @ rows / counts[:, None]
    rows -= offset.repeat(counts, axis=0)
    return origin, offset


def _partly_centred(rows: Matrix, counts: Array, means: Array) -> tuple[Matrix, Array]:
    """Fills in the means, and gives columns x rows and `HeldRows.left`.

    A column that is mostly zero in a group stays so: its mean is too small to cost any digits.
    """
    parts, left = [], np.zeros(means.shape)
    for group, span in _runs(counts):
        own = row_range(rows, span.start, span.stop)
        means[group] = mean = Moments.of_columns(own, Workspace()).mean
        full = 2 * np.bincount(own.indices, minlength=len(mean)) > counts[group]
        parts.append(about(own, mean * full))
        left[group] = np.sqrt(counts[group]) * mean * ~full
    return scipy.sparse.vstack(parts, "csr").T.tocsr(), left


def _values(block: Block) -> Matrix:
    return block.raw if block.shift is block.scale is None else block.dense()


def _diagonals(group: Array, groups: int, block: Block) -> _Summary:
    labels, values = group[block.rows], _values(block)
    summary, order = (
        _Summary.of(labels, groups, (groups, block.shape[1])),
        labels.argsort(stable=True),
    )
    for at, span in _runs(summary.counts):
        found = Moments.of_columns(values[order[span]], block.workspace)
        summary.origins[at], summary.offsets[at] = found.origin, found.offset
        summary.scatter[at] = found.squares
    return summary


def _scatters(
    group: Array, groups: int, pool: int, response: Array | None, block: Block
) -> _Summary:
    labels, values = group[block.rows], block.dense() if block.sparse else _values(block)
    order, own = labels.argsort(stable=True), block.shape[1]
    width = own + (0 if response is None else response.shape[1])
    summary = _Summary.of(labels, groups, (groups // pool, width, width))
    counts = summary.counts.reshape(-1, pool)
    for at, span in _runs(counts.sum(axis=1)):
        members = order[span]
        rows = block.workspace.array("grouped", (len(members), width), FLOAT64)
        rows[:, :own] = values[members]
        if response is not None:
            rows[:, own:] = response[block.rows][members]
        present = np.flatnonzero(counts[at])
        held = at * pool + present
        means = _centre_each(rows, counts[at, present].astype(int))
        summary.origins[held], summary.offsets[held] = means
        np.matmul(rows.T, rows, out=summary.scatter[at])
    return summary
