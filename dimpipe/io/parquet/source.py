"""The numeric columns of a Parquet file, decoded a few column chunks at a time."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array, DType, Workspace, overlapping
from dimpipe.errors import DataError
from dimpipe.io.files import not_whole
from dimpipe.io.parquet.opening import open_parquet, version_of
from dimpipe.io.parquet.pages import ListChunk
from dimpipe.io.parquet.table import ParquetTable
from dimpipe.io.tables.arrow import from_numbers, numbers
from dimpipe.storage.paths import is_remote
from dimpipe.storage.ranges import WINDOW_BYTES
from dimpipe.storage.source import Source, Tile, check_matrix
from dimpipe.units import MB

# The size of a batch: enough to spread the cost of a call, and little enough to stay in cache.
BATCH_BYTES = 4 * MB
_DECODING_COPIES = 4
# Plain columns of a row group are decoded together up to this size, to stay in L2 cache.
_COLUMNS_BYTES = 1 * MB
# Arrow's own readers hold a page or two for each open column.
_PAGE_BYTES = 4 * MB
_MOST_THREADS = 4
# A row group of lists that is larger than this is read a few batches at a time.
_LONG_GROUP_BYTES = 32 * MB
# A page at the edge of two tiles is decoded for both, so a tile should have several.
_PAGED_BATCHES = 4

Batches = Iterator[tuple[int, list[Any]]]
"""Some columns, a batch at a time, each with its first row."""

# Where each thread has come to in a long row group. Arrow can begin only at the start of one.
_CURSOR = threading.local()


@dataclass(frozen=True)
class Field:
    name: str
    shape: tuple[int, ...] = ()
    """The length of its lists or Spark vectors, and then of any lists inside those."""

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class ParquetSource(Source):
    """A matrix whose columns are the `fields`, in row groups of the given `heights`."""

    read_rate = 1e9
    footer_bytes = 0
    """For a footer that each read may have to parse, since other files' have taken its place."""

    def __init__(
        self,
        path: Path,
        table: ParquetTable,
        fields: list[Field],
        dtype: DType,
        heights: list[int],
        threads: int,
        list_chunks: Sequence[ListChunk | None] = (),
    ) -> None:
        """`threads` is how many columns Arrow may decode at once in one read.

        `list_chunks` are, for each row group, a quicker way to read a lone column of lists.
        """
        self.path, self.name, self.dtype = path.absolute(), table.name, dtype
        self.table, self.fields, self.list_chunks = table, fields, list_chunks
        widths = [field.width for field in fields]
        self._row_edges = list(accumulate(heights, initial=0))
        self._column_edges = list(accumulate(widths, initial=0))
        self.shape = check_matrix(self.name, (self._row_edges[-1], self._column_edges[-1]), dtype)
        self._widest = max(widths)
        self._threads = 1 if self._widest > 1 else min(threads, _MOST_THREADS)
        self._batch_height = max(BATCH_BYTES // (8 * self._widest), 1)
        group_bytes = max(heights) * self._widest * dtype.itemsize
        self._streamed = self._widest > 1 and len(fields) == 1 and group_bytes > _LONG_GROUP_BYTES
        least = self._batch_height * (_PAGED_BATCHES if any(list_chunks) else 1)
        self.chunk_shape = least if self._streamed else max(heights), self._widest
        # Threads that read ahead would each fetch a long row group from its start.
        self.remote = is_remote(path) and not self._streamed
        self._group_bytes = 8 * max(heights) * self.shape[1]

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        lists = self._widest > 1
        if lists:
            values = workspace.array("tile", tile.shape, self.dtype)
        else:  # column-major, as the file is
            values = workspace.array("tile", tile.shape[::-1], self.dtype).T
        fields = overlapping(self._column_edges, tile.columns)
        groups: Sequence[int] = overlapping(self._row_edges, tile.rows)
        if self.list_chunks and tile.shape[1] == self.shape[1]:
            groups = [at for at in groups if not self._from_pages(at, tile, values, workspace)]
        if self._streamed or not groups:
            for group in groups:
                self._fill(self._resumed(group, tile.rows), fields, tile, values)
            return values
        whole = self.remote and self.path.stat().st_size <= 2 * values.nbytes
        with open_parquet(self.path, self.name, whole=whole and tile.shape == self.shape) as file:
            if self.remote:
                file.preload(groups, [self.fields[at].name for at in fields])
            for group in groups:
                top, bottom = self._row_edges[group : group + 2]
                count = 1 if lists else max(_COLUMNS_BYTES // (8 * max(bottom - top, 1)), 1)
                count = max(count, self._threads)
                for first in range(0, len(fields), count):
                    some = fields[first : first + count]
                    self._fill(self._batches(file, group, some), some, tile, values)
        return values

    def _from_pages(self, group: int, tile: Tile, out: Array, workspace: Workspace) -> bool:
        """Try to put a row group into its part of the tile without Arrow."""
        chunk, (top, bottom) = self.list_chunks[group], self._row_edges[group : group + 2]
        part = out[max(top - tile.rows.start, 0) : bottom - tile.rows.start]
        return chunk is not None and chunk.fill(max(tile.rows.start - top, 0), part, workspace)

    def _batches(self, file: Any, group: int, fields: range) -> Batches:
        names, top = [self.fields[at].name for at in fields], self._row_edges[group]
        for batch in self.table.batches(file, names, self._batch_height, group, self._threads):
            yield top, batch
            top += len(batch[0])
        # Arrow stops where damaged pages do, which would leave the rest of a tile unset.
        if top != self._row_edges[group + 1]:
            cause = f"row group {group:,} does not have the rows that the footer states"
            raise not_whole(Path(self.name), "Parquet file", cause)

    def _resumed(self, group: int, rows: slice) -> Batches:
        """A long row group's batches, from this thread's last if that is not beyond these rows."""

        def from_the_start() -> Batches:
            with open_parquet(self.path, self.name) as file:
                yield from self._batches(file, group, range(1))

        key = version_of(self.path), self.fields, group
        earlier, last, rest = vars(_CURSOR).pop("place", (None, None, None))
        if earlier == key and last[0] <= rows.start:
            batches: Batches = chain([last], rest)
        else:
            batches = rest = from_the_start()
        for top, batch in batches:
            if rows.stop < self._row_edges[group + 1]:
                _CURSOR.place = key, (top, batch), rest
            yield top, batch
            vars(_CURSOR).clear()

    def _fill(self, batches: Batches, fields: range, tile: Tile, out: Array) -> None:
        """Put some fields of one row group into their part of the tile."""
        for top, batch in batches:
            bottom = top + len(batch[0])
            start, stop = max(top, tile.rows.start), min(bottom, tile.rows.stop)
            if start >= stop:  # the tile begins in a later batch
                continue
            rows = slice(start - tile.rows.start, stop - tile.rows.start)
            for at, whole in zip(fields, batch, strict=True):
                field, left = self.fields[at], self._column_edges[at] - tile.columns.start
                column = whole.slice(start - top, stop - start)
                if not field.shape:
                    out[rows, left] = numbers(column)
                else:
                    cells = self._vectors(column, field, start)[:, max(-left, 0) :]
                    target = out[rows, max(left, 0) : left + field.width]
                    target[...] = cells[:, : target.shape[1]]
            if bottom >= tile.rows.stop:
                return

    def _vectors(self, column: Any, field: Field, first_row: int) -> Array:
        """Lists or Spark vectors, dense or sparse, as rows. A null gives a row of NaN."""
        lengths = vector_lengths(column)
        if len(odd := np.flatnonzero((lengths != field.shape[0]) & (lengths >= 0))):
            raise DataError(
                f'{self.name}, row {first_row + odd[0]:,}, column "{field.name}": the list has '
                f"{lengths[odd[0]]:,} values, but the first has {field.shape[0]:,}. "
                "Make them equal."
            )
        shape = (len(column), field.width)
        if not pa.types.is_struct(column.type) and not column.null_count:
            return self._flat(column, field).reshape(shape)
        cells = np.zeros(shape, self.dtype)
        cells[lengths < 0] = np.nan
        dense = lengths >= 0
        if pa.types.is_struct(column.type):
            sparse = dense & (numbers(pc.struct_field(column, "type")) == 0)
            entries, dense = column.filter(from_numbers(sparse)), dense & ~sparse
            lists = entries.field("indices")
            rows = np.repeat(np.flatnonzero(sparse), numbers(pc.list_value_length(lists)))
            indices = numbers(lists.flatten())
            if len(indices) and not 0 <= indices.min() <= indices.max() < shape[1]:
                raise DataError(
                    f'{self.name}: "{field.name}" has an index out of range. Rewrite it.'
                )
            cells[rows, indices] = numbers(entries.field("values").flatten())
            column = column.field("values")
        cells[dense] = self._flat(column.filter(from_numbers(dense)), field).reshape(-1, shape[1])
        return cells

    def _flat(self, lists: Any, field: Field) -> Array:
        values = lists.flatten()
        for length in field.shape[1:]:
            if (vector_lengths(values) != length).any():
                raise DataError(
                    f'{self.name}, column "{field.name}": its inner lists do not all have '
                    f"{length:,} values, as the first has. Make them equal."
                )
            values = values.flatten()
        return numbers(values)

    def tile_bytes(self, rows: int, columns: int) -> int:
        decoding = min(
            _DECODING_COPIES * BATCH_BYTES + _PAGE_BYTES, _DECODING_COPIES * self._group_bytes + MB
        )
        if self._streamed and is_remote(self.path):
            decoding += 2 * WINDOW_BYTES
        return super().tile_bytes(rows, columns) + self._threads * decoding + self.footer_bytes

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        """Cut at the ends of row groups, which need not be equal, and inside long ones."""
        cuts, previous = [start], start
        for edge in [*(top for top in self._row_edges if start < top < stop), stop]:
            if edge - cuts[-1] > length and previous > cuts[-1]:
                cuts.append(previous)
            cuts += range(cuts[-1] + length, edge, length)
            previous = edge
        return [*cuts, stop]


def vector_lengths(column: Any) -> Array:
    """The length of each list or Spark vector, or -1 for a null."""
    if pa.types.is_struct(column.type):
        listed = pc.list_value_length(pc.struct_field(column, "values"))
        lengths = pc.coalesce(pc.struct_field(column, "size"), listed)
    else:
        lengths = pc.list_value_length(column)
    return np.nan_to_num(numbers(lengths), nan=-1).astype(np.int64)
