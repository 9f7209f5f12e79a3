"""A long target or groups, read in place from a Parquet file's row groups by whoever needs them."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.io.parquet.opening import open_parquet
from dimpipe.io.parquet.table import ParquetTable
from dimpipe.io.request import Request
from dimpipe.io.tables.annotations import class_words
from dimpipe.io.tables.arrow import from_texts, numbers, stored_numbers, unchunked
from dimpipe.io.tables.labels import LabelCollector
from dimpipe.io.tables.texts import EMPTY, hash_column, plain_text, python_texts
from dimpipe.storage import recent
from dimpipe.storage.labels import BAND, StoredLabels
from dimpipe.storage.paths import AnyPath

# Text whose first cells repeat this often is decoded through a dictionary.
_FIRST_CELLS, _MOST_DISTINCT = 1024, 512


def labels_in_place(
    path: AnyPath, file: Any, table: ParquetTable, name: str, request: Request
) -> StoredLabels | None:
    """None if their type depends on cells further down, as that of numbers in text does."""
    groups = [file.metadata.row_group(at) for at in range(file.metadata.num_row_groups)]
    edges = list(accumulate((group.num_rows for group in groups), initial=0))
    column, kind = _Column(path.absolute(), table, name, edges), table.types[name]
    missing = request.options.missing_values
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        keeps_type = pa.types.is_floating(kind) or _has_no_nulls(groups, name)
        if request.options.missing_numbers or not keeps_type:
            return None
        return StoredLabels(partial(_read_numbers, column), edges[-1])
    first = LabelCollector(request, missing, ".")
    first.append(next(table.batches(file, [name], _FIRST_CELLS))[0])
    words = class_words(request, missing)
    if not (first.has_words or pa.types.is_boolean(kind)):
        return None
    gaps = sorted({*missing} - words)
    hashes = StoredLabels(partial(_read_hashes, column, gaps), edges[-1])
    return StoredLabels(partial(_read_texts, column, gaps), edges[-1], hashes=hashes)


def _has_no_nulls(groups: list[Any], name: str) -> bool:
    """Whether the statistics of every row group say so."""
    paths = [groups[0].column(at).path_in_schema for at in range(groups[0].num_columns)]
    if name not in paths:
        return False
    each = (group.column(paths.index(name)).statistics for group in groups)
    return all(one is not None and one.has_null_count and not one.null_count for one in each)


@dataclass(frozen=True, eq=False)
class _Column:
    path: AnyPath
    table: ParquetTable
    name: str
    edges: list[int]
    """Those of the row groups."""

    def read(self, start: int, stop: int) -> Any:
        """A row group can only be decoded from its start, so each thread keeps its place."""
        batches, top, batch = recent.recall(self) or (None, 0, ())
        group, parts = bisect_right(self.edges, start) - 1, []
        if batches is None or top > start or top + len(batch) < self.edges[group]:
            batches = _batches(self.path, self.table, self.name, range(group, len(self.edges) - 1))
            top, batch = self.edges[group], ()
        while start < stop:
            while top + len(batch) <= start:
                top, batch = top + len(batch), next(batches)
            parts.append(batch[start - top : stop - top])
            start += len(parts[-1])
        if stop < self.edges[-1]:
            recent.keep(self, (batches, top, batch))
        return pa.chunked_array(parts)


def _batches(path: AnyPath, table: ParquetTable, name: str, groups: range) -> Iterator[Any]:
    with open_parquet(path, table.name) as file:
        for group in groups:
            yield from (batch for (batch,) in table.batches(file, [name], BAND, group))


def _read_numbers(column: _Column, start: int, stop: int) -> Array:
    return numbers(column.read(start, stop)).copy()


def _coded(column: _Column, gaps: list[str], start: int, stop: int) -> tuple[Any, Array | slice]:
    """Texts, with "" for a gap, and the place of each row among them."""
    cells = column.read(start, stop)
    places: Array | slice = slice(None)
    cells = cells.cast(pa.large_string())
    if len(pc.unique(cells[:_FIRST_CELLS])) <= _MOST_DISTINCT:
        encoded = unchunked(cells).dictionary_encode("encode")
        cells, places = encoded.dictionary, stored_numbers(encoded.indices)
    texts = plain_text(cells)
    return pc.if_else(pc.is_in(texts, from_texts(gaps)), EMPTY, texts), places


def _read_hashes(column: _Column, gaps: list[str], start: int, stop: int) -> Array:
    texts, places = _coded(column, gaps, start, stop)
    return hash_column(texts)[places]


def _read_texts(column: _Column, gaps: list[str], start: int, stop: int) -> Array:
    texts, places = _coded(column, gaps, start, stop)
    return python_texts(texts)[places]
