"""CSV and other text tables: parsed once, into memory if small and otherwise to scratch."""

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
from dimpipe.io.csv.dialect import Dialect, sniff
from dimpipe.io.csv.edges import judge_edges
from dimpipe.io.csv.file import ParsedLines, TextFile
from dimpipe.io.csv.footer import stated_extent
from dimpipe.io.csv.lines import Extent
from dimpipe.io.csv.parsing import Parser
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
    Column,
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
from dimpipe.io.tables.spellings import names_in_job, respelled
from dimpipe.io.tables.summaries import Tally, find_suspects
from dimpipe.storage.flat import flat_source
from dimpipe.storage.scratch import ScratchFile, Spool, Unparsed
from dimpipe.storage.source import Loader, Source, Tile, Wrapped
from dimpipe.storage.stored import Stored
from dimpipe.units import MB, counted

SMALLEST_PIECE, LARGEST_PIECE = 1 * MB, 16 * MB
"""The limits on the bytes of text that are parsed at once."""
# A piece should stay in the processor's cache, but hold many rows.
_USUAL_PIECE, _PIECE_PER_COLUMN = 2 * MB, 100
# Memory for each byte parsed: a one-digit cell is two bytes, but eight in Arrow and eight in NumPy.
_BYTES_PER_BYTE = 12


@dataclass(frozen=True)
class _Rows:
    """The rows that have been parsed."""

    features: Stored
    labels: dict[str, Any]
    lines: ParsedLines
    tally: Tally
    share: float
    """How much of the file they are: less than 1 if a plan stopped early."""
    buffer_bytes: int
    """The most memory that parsing them took."""


def read_csv(
    path: Path, request: Request, name: str = "", sheet: ScratchFile | None = None
) -> Dataset:
    """Read a text table. For a copy of a `sheet`, messages give its workbook's `name`."""
    name, options = name or str(path), request.options
    parser, rows, notices = _samples(path, name, request, sheet, stated_extent(path, name, request))
    roles, columns, labels = parser.roles, parser.columns, rows.labels
    if "target" in labels.keys() - request.optional and request.labels_only in ("", "target"):
        _check_target(labels["target"], columns[roles.labels["target"]].name, rows.lines)

    notices = [*(f"{name}: {one}" for one in parser.dialect.notices), *roles.notices, *notices]
    if options.skip_footer:
        notices.append(f"{name}: {counted(options.skip_footer, 'line')} at the end skipped.")
    height, width = round(rows.lines.height / rows.share), len(roles.features)
    if rows.share < 1:
        labels = {one: placeholder_labels(request, one, labels[one], height) for one in labels}
        notices.append(f"{name}: rows are estimated from its start.")
    if rows.share < 1:
        source: Source = Unparsed(name, (height, max(width, 1)), FLOAT64)
    else:
        parsed = flat_source(rows.features, name) if width else no_features(name, height)
        source = _LineNumbered(parsed, rows.lines)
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


def _samples(
    path: Path, name: str, request: Request, sheet: ScratchFile | None, extent: Extent
) -> tuple[Parser, _Rows, list[str]]:
    """Parse a table; and again without its totals, since they also mislead as to its columns."""
    options = request.options
    sniffed = sniff(path, name, options, extent, request.dialects)
    columns = _in_known_case(sniffed, request)
    roles = with_keys(name, assign_roles(name, columns, request), columns, request)
    dialect = replace(sniffed, columns=columns)
    file = TextFile(path, name, dialect, options.encoding, _piece_bytes(len(columns)), sheet)
    parser = Parser(file, with_annotations(roles, columns, request), options)
    rows = _parse(parser, request)
    if rows.share < 1:
        return parser, rows, parser.notices
    suspects = find_suspects(rows.tally, rows.features, like_rows=not options.transpose)
    if parser.edge_fault and not any(one.certain for one in suspects):
        raise parser.edge_fault
    inner, notices = judge_edges(suspects, rows.lines, options)
    notices += parser.notices
    if inner == extent:
        if parser.edge_fault:
            raise parser.edge_fault
        return parser, rows, notices
    if request.dialects[0] is sniffed:
        request.dialects.clear()
    del rows
    parser, rows, later = _samples(path, name, request, sheet, inner)
    return parser, rows, list(dict.fromkeys([*notices, *later]))


def _in_known_case(dialect: Dialect, request: Request) -> list[Column]:
    """The columns, with their names in the letter case of the first file, and then of the job."""
    columns, first = dialect.columns, request.dialects[0].columns
    if columns is not first:
        columns = respelled(columns, (column.name for column in first))
    return respelled(columns, names_in_job(request))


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
    tally = Tally(len(parser.features))
    starts, sizes, share = [], [], 1.0
    pieces = file.pieces("" if request.planning else f"parsing {file.path.name}")
    with closing(pieces), closing(prefetch_map(parser.attempt, pieces, threads)) as attempts:
        for piece, text, attempt in attempts:
            starts.append(features.length)
            sizes.append(len(piece.text))
            parsed = parser.finish(piece, text, attempt)
            features.append(parsed.features)
            tally.add(parsed.features)
            for label, column in parsed.labels.items():
                labels[label].append(column)
            if parser.ended:
                break
            if not piece.last and request.skips(round(sum(sizes) / piece.share)):
                share = piece.share
                break
    pa.default_memory_pool().release_unused()
    if not features.length:
        raise no_rows(file.name)
    gathered = {label: collector.finish() for label, collector in labels.items()}
    buffer_bytes = _BYTES_PER_BYTE * sum(nlargest(prefetch_depth(threads), sizes))
    lines = ParsedLines(file, starts, features.length)
    return _Rows(features.finish(), gathered, lines, tally, share, buffer_bytes)


def _check_target(values: Any, column: str, lines: ParsedLines) -> None:
    """Refuse a word among measurements, since it would turn each of them into a class."""
    if (row := stray_word(values)) is not None:
        raise DataError(
            f'{lines.file.name}, {lines.place(row)}, column "{column}": "{values[row][:60]}" is '
            'not a number, as the other labels are. Correct it, or list it under "missing_values".'
        )


class _LineNumbered(Wrapped):
    """A source whose messages name a row by its line in the file."""

    def __init__(self, inner: Source, lines: ParsedLines) -> None:
        super().__init__(inner)
        self.lines = lines

    def loader(self, tile: Tile) -> Loader:
        return self.inner.loader(tile)

    def describe_row(self, row: int) -> str:
        return self.lines.place(row)
