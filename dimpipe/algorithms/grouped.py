"""Moments of each group of rows, such as a class in a fold, from one pass."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dimpipe.algorithms.moments import finite
from dimpipe.algorithms.table import Rows, gather_columns, table_footprint
from dimpipe.core.block import Block
from dimpipe.core.budget import Footprint
from dimpipe.core.layout import Access
from dimpipe.errors import BudgetError
from dimpipe.numerics.arrays import FLOAT64, Array
from dimpipe.numerics.moments import Moments

# A spread below this share of the mean is the mean's own rounding.
_ROUNDING = 64 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Stack:
    """Moments of the same columns in several sets of rows, along the first axis."""

    counts: Array
    means: Array
    scatter: Array
    """Centred: a matrix for each set, or only its diagonal."""

    @property
    def squares(self) -> Array:
        whole = self.scatter.ndim > self.means.ndim
        return np.einsum("...ii->...i", self.scatter) if whole else self.scatter

    @property
    def varies(self) -> Array:
        return self.squares > self.counts[..., None] * (_ROUNDING * self.means) ** 2

    def pooled(self, members: Array) -> "Stack":
        """The moments of unions of the sets. `members` is a mask of unions x sets."""
        weights = members * self.counts
        counts = weights.sum(axis=1)
        # Measuring from one of the means keeps a constant column exactly constant.
        origins = self.means[weights.argmax(axis=1)]
        gaps = self.means - origins[:, None]
        offsets = np.einsum("us,usc->uc", weights / np.maximum(counts, 1)[:, None], gaps)
        gaps = (gaps - offsets[:, None]) * np.sqrt(weights)[..., None]
        scatter = np.tensordot(members.astype(float), self.scatter, 1)
        scatter += gaps.mT @ gaps if self.scatter.ndim == 3 else (gaps**2).sum(axis=1)
        return Stack(counts, origins + offsets, scatter)


@dataclass(frozen=True, eq=False)
class GroupMoments:
    """Each group's scatter is kept as a matrix, as its diagonal, or as the centred rows."""

    counts: Array
    means: Array
    kept: list[Array]
    as_rows: bool = False

    @property
    def nbytes(self) -> int:
        return self.means.nbytes + sum(part.nbytes for part in self.kept)

    def of_columns(self, columns: Array) -> Stack:
        if self.as_rows:
            scatter = [(chosen := rows[columns]) @ chosen.T for rows in self.kept]
        else:
            scatter = [part[np.ix_(*[columns] * part.ndim)] for part in self.kept]
        return Stack(self.counts, self.means[:, columns], np.array(scatter))

    def root(self, group: int) -> Array:
        """Rows, real or not, whose products are this group's scatter."""
        if self.as_rows:
            return self.kept[group].T
        size = np.sqrt(np.maximum(self.kept[group].diagonal(), 0))
        size[size == 0] = 1
        values, vectors = np.linalg.eigh(self.kept[group] / size / size[:, None])
        root = (vectors * np.sqrt(np.maximum(values, 0))).T * size
        return root * (self.kept[group].diagonal() > 0)


@dataclass(frozen=True, eq=False)
class Grouping:
    """Rows with their groups, and what is wanted of them."""

    rows: Rows
    group: Array
    """Each row's, from 0 to `groups`."""
    groups: int
    diagonal: bool = False
    response: Array | None = None
    """Rows x more columns, which go after the others."""
    working: int = 0
    """Memory for what is done with the moments."""

    @property
    def width(self) -> int:
        return self.rows.shape[1] + (0 if self.response is None else self.response.shape[1])

    def plan(self) -> tuple[Access, bool]:
        """How to read, and whether to keep the rows: they may be smaller than their moments."""
        height, work = self.rows.shape[0], f"the moments of {self.width:,} columns"
        as_rows = table_footprint(height, self.width, FLOAT64, self.working)
        if self.diagonal:
            return self.rows.access(self._footprint()), False
        if height > self.groups * self.width:
            try:
                return self.rows.access(self._footprint()), False
            except BudgetError as refusal:
                try:
                    return self.rows.room_for(as_rows, work), True
                except BudgetError as other:
                    raise min(refusal, other, key=lambda error: error.needed) from None
        return self.rows.room_for(as_rows, work), True

    def kept_bytes(self) -> int:
        as_rows = self.plan()[1]
        return 8 * self.rows.shape[0] * self.width if as_rows else self._footprint().summary

    def moments(self) -> GroupMoments:
        if self.plan()[1]:
            return self._centred_rows()
        # Moments take a shift and scale as a whole more cheaply than blocks do one by one.
        view = self.rows.parts[0].view
        alike = len(self.rows.parts) == 1 and self.response is None
        rows = self.rows
        if alike:
            rows = Rows((replace(rows.parts[0], view=replace(view, shift=None, scale=None)),))
        summarize = partial(_summarize, self.group, self.response, self.diagonal, alike)
        found = rows.reduce(summarize, self._footprint(), "moments by group").by_group
        counts, means = np.zeros(self.groups), np.zeros((self.groups, self.width))
        kept = [np.broadcast_to(0.0, (self.width,) * (2 - self.diagonal))] * self.groups
        while found:
            group, moments = found.popitem()
            finite(self.rows.parts[0], moments)
            moments = moments.rescaled(view.shift, view.scale) if alike else moments
            counts[group], means[group] = moments.count, moments.mean
            kept[group] = moments.squares if self.diagonal else moments.scatter
        return GroupMoments(counts, means, kept)

    def _footprint(self) -> Footprint:
        summary = 8 * self.groups * self.width * (3 if self.diagonal else self.width + 3)
        dense = not (self.diagonal and self.response is None and len(self.rows.parts) == 1)
        finish = summary + self.working
        return Footprint(24, 24, summary, self.group.nbytes, finish=finish, densifies=dense)

    def _centred_rows(self) -> GroupMoments:
        table = gather_columns(self.rows)
        counts = np.bincount(self.group, minlength=self.groups)
        means, kept = np.zeros((self.groups, self.width)), []
        for group, count in enumerate(counts):
            members = self.group == group
            rows = table.compress(members, axis=1)
            if self.response is not None:
                rows = np.vstack([rows, self.response[members].T])
            if count:
                origin = rows[:, 0].copy()
                rows -= origin[:, None]
                offset = rows.mean(axis=1)
                rows -= offset[:, None]
                means[group] = origin + offset
                squares = np.einsum("ij,ij->i", rows, rows)
                finite(self.rows.parts[0], Moments(count, origin, offset, squares))
            kept.append(rows)
        return GroupMoments(counts.astype(float), means, kept, as_rows=True)


@dataclass(eq=False)
class _Summary:
    by_group: dict[int, Moments]

    def __iadd__(self, other: Self) -> Self:
        for group, moments in other.by_group.items():
            if group in self.by_group:
                self.by_group[group] += moments
            else:
                self.by_group[group] = copy.deepcopy(moments)
        return self


def _summarize(
    group: Array, response: Array | None, diagonal: bool, stored: bool, block: Block
) -> _Summary:
    values = block.raw if stored or block.shift is block.scale is None else block.dense()
    labels, found = group[block.rows], {}
    for label in np.unique(labels).tolist():
        members = np.flatnonzero(labels == label)
        rows = values if len(members) == len(labels) else values[members]
        if response is not None:
            shape = len(members), block.shape[1] + response.shape[1]
            joined = block.workspace.array("joined", shape, FLOAT64)
            joined[:, : block.shape[1]] = rows if isinstance(rows, np.ndarray) else rows.toarray()
            joined[:, block.shape[1] :] = response[block.rows][members]
            rows = joined
        if diagonal:
            found[label] = Moments.of_columns(rows, block.workspace)
        else:
            found[label] = Moments.of(rows, FLOAT64, block.workspace)
    return _Summary(found)
