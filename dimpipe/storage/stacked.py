"""Several sources, one under another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, DType, Matrix, Workspace, csr_view, overlapping
from dimpipe.storage.source import SPARSE_COPIES, Loader, Source, Tile

# Only a large source is read in tiles of so many entries.
_MANY_ENTRIES = 2**19


@dataclass(frozen=True, eq=False)
class StackedPart:
    """One of the stacked sources."""

    source: Source
    columns: Array | None
    """Which of its columns to take, in order, if not simply all; -1 for one that it lacks."""


class StackedSource(Source):
    def __init__(
        self, parts: Sequence[StackedPart], name: str, width: int, gap: float = np.nan
    ) -> None:
        """`gap` fills the columns that a dense part lacks."""
        sources = [part.source for part in parts]
        self.parts, self.name, self.gap = parts, name, gap
        self._edges = list(accumulate((source.shape[0] for source in sources), initial=0))
        self.shape = self._edges[-1], width
        self.dtype = np.result_type(*{source.dtype for source in sources})
        lacking = any(part.columns is not None and (part.columns < 0).any() for part in parts)
        if lacking and sources[0].density is None and np.isnan(gap):
            self.dtype = np.result_type(self.dtype, np.float32)
        self._picked = any(part.columns is not None for part in parts)
        chunk_height = max(min(source.chunk_shape[0], source.shape[0]) for source in sources)
        chunk_width = width if self._picked else max(source.chunk_shape[1] for source in sources)
        self.chunk_shape = chunk_height, chunk_width
        if sources[0].density is not None:
            filled = sum((one.density or 0) * one.shape[0] for one in sources)
            self.density = filled / self.shape[0]
        self.read_rate = min(source.read_rate for source in sources)
        self.resident_bytes = sum(source.resident_bytes for source in sources)
        self.reader_bytes = max(source.reader_bytes for source in sources)
        self.remote = any(source.remote for source in sources)
        self.readable = all(source.readable for source in sources)

    def loader(self, tile: Tile) -> Loader:
        reads = []
        for part, _, rows in self._under(tile.rows.start, tile.rows.stop):
            span, picked = tile.columns, None
            if part.columns is not None:
                span, picked = slice(0, part.source.shape[1]), part.columns[tile.columns]
            reads.append((part.source.loader(Tile(rows, span)), picked))
        return partial(_stack, reads, tile.shape, self.dtype, self.gap)

    def tile_bytes(self, rows: int, columns: int) -> int:
        sources = [part.source for part in self.parts]
        reading = max(
            one.tile_bytes(min(rows, one.shape[0]), one.shape[1] if self._picked else columns)
            for one in sources
        )
        # A pass by rows stops at each file's end, so a tile that needs no change is not copied.
        unchanged = not self._picked and all(source.dtype == self.dtype for source in sources)
        if unchanged and columns >= self.shape[1]:
            return reading
        copies = 2 if self._picked else 1
        share = 1 if self.density is None else SPARSE_COPIES * self.density
        return reading + round(copies * share * super().tile_bytes(rows, columns))

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        cuts = [start]
        for part, top, rows in self._under(start, stop):
            cuts += [top + cut for cut in part.source.cuts(rows.start, rows.stop, length)[1:]]
        return cuts

    def cropped(self, columns: Array) -> tuple[Source, Array]:
        parts = []
        for part in self.parts:
            own = columns if part.columns is None else part.columns[columns]
            parts.append(
                StackedPart(*part.source.cropped(own) if own.min() >= 0 else (part.source, own))
            )
        if all(new.source is old.source for new, old in zip(parts, self.parts, strict=True)):
            return self, columns
        return StackedSource(parts, self.name, len(columns), self.gap), np.arange(len(columns))

    def describe_row(self, row: int) -> str:
        [(part, _, rows)] = self._under(row, row + 1)
        return f"{part.source.name}, {part.source.describe_row(rows.start)}"

    def _under(self, start: int, stop: int) -> Iterator[tuple[StackedPart, int, slice]]:
        """Each part with rows in this span: its first row in the stack, and its own rows there."""
        for at in overlapping(self._edges, slice(start, stop)):
            top, bottom = self._edges[at : at + 2]
            yield self.parts[at], top, slice(max(start, top) - top, min(stop, bottom) - top)


def _stack(
    reads: list[tuple[Loader, Array | None]],
    shape: tuple[int, int],
    dtype: DType,
    gap: float,
    workspace: Workspace,
) -> Matrix:
    sparse_parts, row = [], 0
    for loader, picked in reads:
        values = loader(workspace)
        if picked is not None and _is_large(values, picked):
            from dimpipe.arrays.entry_loops import take_columns

            values = take_columns(values, picked, workspace)
        elif picked is not None:
            values = _picked(values, picked, dtype, gap)
        if len(reads) == 1:
            return values.astype(dtype, copy=False)
        if isinstance(values, np.ndarray):
            stack = workspace.array("stack", shape, dtype)
            stack[row : row + len(values)] = values
            row += len(values)
        else:
            sparse_parts.append(values.astype(dtype))
    return scipy.sparse.vstack(sparse_parts, format="csr") if sparse_parts else stack


def _is_large(values: Matrix, columns: Array) -> bool:
    """Whether a compiled loop should choose these columns. It can take each only once."""
    many = not isinstance(values, np.ndarray) and values.nnz >= _MANY_ENTRIES
    return many and bool(np.bincount(columns[columns >= 0]).max(initial=0) == 1)


def _picked(values: Matrix, columns: Array, dtype: DType, gap: float) -> Matrix:
    """These columns. One that is absent is zeros among sparse values, and `gap` among dense."""
    present = columns >= 0
    if present.all():
        return values[:, columns]
    if isinstance(values, np.ndarray):
        picked = values[:, columns].astype(dtype, copy=False)
        picked[:, ~present] = gap
        return picked
    some = values[:, columns[present]]
    places = np.flatnonzero(present).astype(some.indices.dtype)
    return csr_view(some.data, places[some.indices], some.indptr, len(columns))
