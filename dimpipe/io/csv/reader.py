"""CSV and other text tables: parsed once, into memory if small and otherwise to scratch."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import FLOAT64
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.csv.cells import stray_word
from dimpipe.io.csv.dialect import sniff
from dimpipe.io.csv.parsing import Parser, TextFile
from dimpipe.io.files import no_rows
from dimpipe.io.prefetch import (
    DECODING_SHARE,
    SHORT_FILE,
    prefetch_depth,
    prefetch_map,
    threads_for,
)
from dimpipe.io.request import Request, placeholder_labels, spare_memory
from dimpipe.io.tables.labels import collectors
from dimpipe.io.tables.roles import (
    assign_roles,
    dataset_fields,
    left_out_as_text,
    no_features,
    oriented,
    other_columns,
    table_dataset,
    with_annotations,
    with_keys,
)
from dimpipe.storage.flat import flat_source
from dimpipe.storage.scratch import ScratchFile, Spool, Unparsed
from dimpipe.storage.source import Loader, Source, Tile, Wrapped
from dimpipe.units import MB

SMALLEST_PIECE, LARGEST_PIECE = 1 * MB, 16 * MB
"""The limits on the bytes of text that are parsed at once."""
# A piece should stay in the processor's cache, but hold many rows.
_USUAL_PIECE, _PIECE_PER_COLUMN = 2 * MB, 100
# Memory for each byte parsed: a one-digit cell is two bytes, but eight in Arrow and eight in NumPy.
_BYTES_PER_BYTE = 12


@dataclass(frozen=True)
class _Rows:
    """The rows that have been parsed."""

    features: Spool
    labels: dict[str, Any]
    starts: list[int]
    """The first row of each piece."""
    share: float
    """How much of the file they are: less than 1 if a plan stopped early."""
    buffer_bytes: int
    """The most memory that parsing them took."""


def read_csv(
    path: Path, request: Request, name: str = "", sheet: ScratchFile | None = None
) -> Dataset:
    """Read a text table. For a copy of a `sheet`, messages give its workbook's `name`."""
    name, options = name or str(path), request.options
    dialect = sniff(path, name, options, request.dialects)
    columns = dialect.columns
    roles = with_keys(name, assign_roles(name, columns, request), columns, request)
    roles = with_annotations(roles, columns, request)
    file = TextFile(path, name, dialect, options.encoding, _piece_bytes(len(columns)), sheet)
    parser = Parser(file, roles, options)
    rows = _parse(parser, request)
    labels = rows.labels
    if "target" in labels.keys() - request.optional and request.labels_only in ("", "target"):
        _check_target(labels["target"], columns[roles.labels["target"]].name, file, rows.starts)

    notices = [*dialect.notices, *roles.notices, *parser.notices]
    height, width = round(rows.features.length / rows.share), len(roles.features)
    if rows.share < 1:
        labels = {one: placeholder_labels(request, one, labels[one], height) for one in labels}
        notices.append(f"{name}: rows are estimated from its start.")
    if rows.share < 1:
        source: Source = Unparsed(name, (height, max(width, 1)), FLOAT64)
    else:
        parsed = flat_source(rows.features.finish(), name) if width else no_features(name, height)
        source = _LineNumbered(parsed, file, rows.starts)
    source.reader_bytes = rows.buffer_bytes
    data = table_dataset(source, columns, roles, **dataset_fields(labels, request))
    numbers = [at for at in roles.features if at not in parser.text_columns]
    if parser.text_columns:
        if options.categorical != "auto":
            text = [columns[at].name for at in sorted(parser.text_columns)]
            notices.append(left_out_as_text(name, text))
        data = data.select_columns(np.flatnonzero(np.isin(roles.features, numbers)))
    others = other_columns(columns, numbers)
    kinds = {column: columns[at].annotation_kind for column, at in others.items()}
    unread = Annotations.lazy(kinds, partial(_read_again, path.absolute(), request, name, sheet))
    data = replace(data, source_obs=unread | data.source_obs, notices=tuple(notices))
    return oriented(data, request)


def _read_again(
    path: Path, request: Request, name: str, sheet: ScratchFile | None, columns: Sequence[str]
) -> dict[str, Annotation]:
    """Annotations that nothing had asked for when the table was first read."""
    again = read_csv(path, replace(request, opening=tuple(columns), keys=False), name, sheet)
    return (again.var if request.options.transpose else again.source_obs).opened(columns)


def _piece_bytes(width: int) -> int:
    wanted = max(_USUAL_PIECE, _PIECE_PER_COLUMN * width)
    affordable = int(DECODING_SHARE * spare_memory() / (2 * _BYTES_PER_BYTE))
    return min(wanted, max(affordable, SMALLEST_PIECE), LARGEST_PIECE)


def _parse(parser: Parser, request: Request) -> _Rows:
    """Parse the pieces on several threads, and gather them in order."""
    file, dialect = parser.file, parser.dialect
    serial = request.planning or file.path.stat().st_size < SHORT_FILE
    threads = 1 if serial else threads_for(_BYTES_PER_BYTE * file.piece_bytes)
    features = Spool(request.room, FLOAT64, (len(parser.features),))
    labels = collectors(parser.roles.labels, request, dialect.missing, dialect.decimal)
    starts, sizes, share = [], [], 1.0
    pieces = file.pieces("" if request.planning else f"parsing {file.path.name}")
    with closing(pieces), closing(prefetch_map(parser.attempt, pieces, threads)) as attempts:
        for piece, text, attempt in attempts:
            starts.append(features.length)
            sizes.append(len(piece.text))
            parsed = parser.finish(piece, text, attempt)
            features.append(parsed.features)
            for label, column in parsed.labels.items():
                labels[label].append(column)
            if not piece.last and request.skips(round(sum(sizes) / piece.share)):
                share = piece.share
                break
    pa.default_memory_pool().release_unused()
    if not features.length:
        raise no_rows(file.name)
    gathered = {label: collector.finish() for label, collector in labels.items()}
    buffer_bytes = _BYTES_PER_BYTE * sum(nlargest(prefetch_depth(threads), sizes))
    return _Rows(features, gathered, starts, share, buffer_bytes)


def _check_target(values: Any, column: str, file: TextFile, starts: list[int]) -> None:
    """Refuse a word among measurements, since it would turn each of them into a class."""
    if (row := stray_word(values)) is not None:
        raise DataError(
            f'{file.name}, {_place(file, starts, row)}, column "{column}": "{values[row][:60]}" is '
            'not a number, as the other labels are. Correct it, or list it under "missing_values".'
        )


def _place(file: TextFile, starts: list[int], row: int) -> str:
    """The line of the file that holds a row, for messages."""
    piece = bisect_right(starts, row) - 1
    return file.place(piece, row - starts[piece])


class _LineNumbered(Wrapped):
    """A source whose messages name a row by its line in the file."""

    def __init__(self, inner: Source, file: TextFile, starts: list[int]) -> None:
        super().__init__(inner)
        self.file, self.starts = file, starts

    def loader(self, tile: Tile) -> Loader:
        return self.inner.loader(tile)

    def describe_row(self, row: int) -> str:
        return _place(self.file, self.starts, row)
