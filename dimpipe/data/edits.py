"""The edits pending on a dataset, and how a worker applies them to a tile as it is read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from dimpipe.arrays.core import Array, DType, Matrix, Workspace, row_range
from dimpipe.data.bad_values import check_finite
from dimpipe.data.block import Block
from dimpipe.data.weighting import Weighting
from dimpipe.storage.labels import StoredLabels
from dimpipe.storage.masks import count_before
from dimpipe.storage.source import Axis, Loader, Tile


@dataclass(frozen=True, eq=False)
class View:
    """Edits that cost nothing until a block is read: choose columns, then shift, then scale."""

    columns: Array | None = None
    shift: Array | None = None
    scale: Array | None = None
    allow_missing: bool = False
    """Let NaN through to the method. Infinity is never allowed."""
    shifts_products: bool = False
    """Find `(x - shift) @ f` as `x @ f - shift @ f`: quicker, and accurate for a small shift."""
    density: float | None = None
    """The share of stored cells in the chosen sparse columns, if it has been measured."""

    def squared_shift(self) -> float:
        """The squared length of `shift / scale`. Rounding in `shifts_products` grows with it."""
        if self.shift is None:
            return 0.0
        return float(np.sum((self.shift if self.scale is None else self.shift / self.scale) ** 2))

    def block(
        self,
        values: Matrix,
        rows: slice,
        at: Array | slice,
        source_rows: Array | range,
        workspace: Workspace,
    ) -> Block:
        """Values of the columns `at`, under this shift and scale."""
        shift, scale = (None if edit is None else edit[at] for edit in (self.shift, self.scale))
        return Block(values, rows, at, source_rows, workspace, shift, scale, self.shifts_products)


@dataclass(frozen=True, eq=False)
class RowMap:
    """A function that gives a new row for each row of a block, and what it costs."""

    function: Callable[[Block], Matrix]
    width: int
    dtype: DType
    density: float | None = None
    """The expected share of stored cells, if it returns CSR."""
    row_bytes: int = 0
    """Its working memory for each row, besides its input and output."""
    held_bytes: int = 0
    """The arrays that the function holds."""
    by_column: bool = field(default=False, kw_only=True)
    """Whether each column comes from its own alone. A dense block may then hold only some."""
    affine: tuple[Array, Array | float] | None = None
    """A matrix and an offset, if the function is just `block @ matrix + offset`."""


@dataclass(frozen=True, eq=False)
class Stage:
    """A row map, and the view through which it sees its input."""

    view: View
    row_map: RowMap


@dataclass(frozen=True, eq=False)
class TileRead:
    """One tile that a pass reads."""

    tile: Tile
    first_row: int
    """The number, in the dataset, of its first kept row."""
    keep: Array | None = None
    """Which of its rows a filter keeps."""


@dataclass(frozen=True, eq=False)
class BlockReader:
    """Turns a source's tiles into the blocks that a method sees. All tasks share one."""

    stages: tuple[Stage, ...]
    view: View
    axis: Axis
    block_length: int
    checked: bool = False
    """Whether an earlier pass has found every value of the source finite."""
    weighting: Weighting | None = None
    keep: StoredLabels | None = None
    """A lazy row filter. Reads then come without their `first_row` and `keep`."""

    def blocks(self, read: TileRead, loader: Loader, workspace: Workspace) -> Iterator[Block]:
        if self.keep is not None:
            own, first = self.keep[read.tile.rows], count_before(self.keep, read.tile.rows.start)
            read = TileRead(read.tile, first, None if own.all() else own)
        blocks = self._blocks(read, loader, workspace)
        if self.weighting is None:
            return blocks
        # Weights may lie on disk, so those of the whole tile are read at once.
        first, rows = read.first_row, read.tile.rows
        count = rows.stop - rows.start if read.keep is None else int(np.count_nonzero(read.keep))
        weights = self.weighting[first : first + count]
        return (
            replace(block, weights=weights[block.rows.start - first : block.rows.stop - first])
            for block in blocks
        )

    def _blocks(self, read: TileRead, loader: Loader, workspace: Workspace) -> Iterator[Block]:
        values = loader(workspace)
        source_rows: Array | range = range(read.tile.rows.start, read.tile.rows.stop)
        if self.axis is Axis.COLUMNS:
            yield from self._column_blocks(read, values, source_rows, workspace)
            return
        first = read.first_row
        for start, stop in _even_spans(len(source_rows), self.block_length):
            part, numbers = row_range(values, start, stop), source_rows[start:stop]
            if read.keep is not None:
                kept = np.flatnonzero(read.keep[start:stop])
                part, numbers = part[kept], kept + numbers[0]
            if len(numbers):
                yield self._row_block(part, slice(first, first + len(numbers)), numbers, workspace)
            first += len(numbers)

    def _row_block(
        self, values: Matrix, rows: slice, source_rows: Array | range, workspace: Workspace
    ) -> Block:
        views = [*(stage.view for stage in self.stages), self.view]
        for depth, view in enumerate(views):
            if view.columns is not None:
                values = _take_columns(values, view.columns)
            if depth or not self.checked:
                check_finite(values, source_rows, view.columns, view.allow_missing, depth)
            # Each depth has buffers of its own: a stage may return one as the next one's input.
            space = workspace.inner(depth)
            block = view.block(values, rows, slice(None), source_rows, space)
            if depth < len(self.stages):
                values = self.stages[depth].row_map.function(block)
        return block

    def _column_blocks(
        self, read: TileRead, values: Matrix, source_rows: Array | range, workspace: Workspace
    ) -> Iterator[Block]:
        """Only the columns that come out of the last view are taken, and put through the stages."""
        band, views = read.tile.columns, [*(stage.view for stage in self.stages), self.view]
        positions = self._positions_in(band)
        if read.keep is not None:
            source_rows = np.flatnonzero(read.keep)
        rows = slice(0, len(source_rows))
        for start, stop in _even_spans(len(positions), self.block_length):
            stored, *places = traced_columns(self.stages, self.view, positions[start:stop])
            if (np.diff(stored) == 1).all():
                part = values[:, stored[0] - band.start : stored[-1] + 1 - band.start]
            else:
                part = _take_columns(values, stored - band.start)
            if read.keep is not None:
                part = part[source_rows]
            for depth, (view, at) in enumerate(zip(views, places, strict=True)):
                if depth or not self.checked:
                    check_finite(part, source_rows, stored, view.allow_missing, depth)
                block = view.block(part, rows, at, source_rows, workspace.inner(depth))
                if depth < len(self.stages):
                    part = self.stages[depth].row_map.function(block)
            yield block

    def _positions_in(self, band: slice) -> Array:
        """The dataset's columns that come from this band of the source's."""
        if self._by_stored is None:
            return np.arange(band.start, band.stop)
        stored, positions = self._by_stored
        return np.sort(positions[slice(*np.searchsorted(stored, [band.start, band.stop]))])

    @cached_property
    def _by_stored(self) -> tuple[Array, Array] | None:
        """The source's columns that are chosen, in its order, and the position of each."""
        views = [*(stage.view for stage in self.stages), self.view]
        if not (choices := [view.columns for view in views if view.columns is not None]):
            return None
        stored = traced_columns(self.stages, self.view, np.arange(len(choices[-1])))[0]
        order = np.argsort(stored, kind="stable")
        return stored[order], order


def traced_columns(stages: tuple[Stage, ...], view: View, positions: Array) -> list[Array]:
    """Where some columns lie in the source, and then after each view, if stages go `by_column`."""
    places = [positions]
    for one in (view, *(stage.view for stage in reversed(stages))):
        places.append(places[-1] if one.columns is None else one.columns[places[-1]])
    return places[::-1]


def _even_spans(length: int, longest: int) -> Iterator[tuple[int, int]]:
    count = -(-length // longest)
    return pairwise(length * part // max(count, 1) for part in range(count + 1))


def _take_columns(values: Matrix, columns: Array) -> Matrix:
    if isinstance(values, np.ndarray) and values.flags.c_contiguous:
        return values.take(columns, axis=1)
    return values[:, columns]
