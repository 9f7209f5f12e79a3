"""CSV and other text tables: parsed once, into memory if small and otherwise to scratch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import FLOAT64
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.serialization import digest
from dimpipe.engine.session import current
from dimpipe.errors import DataError
from dimpipe.io.csv.cells import stray_word
from dimpipe.io.csv.dialect import Dialect, sniff
from dimpipe.io.csv.edges import judge_edges
from dimpipe.io.csv.file import ParsedLines, TextFile
from dimpipe.io.csv.footer import stated_extent
from dimpipe.io.csv.gathering import features_of, labels_of, parse_spans, tally_of
from dimpipe.io.csv.lines import Extent, can_seek
from dimpipe.io.csv.parsing import Above, Parser
from dimpipe.io.csv.splitting import Span, spans
from dimpipe.io.csv.stretch import Parsed, Work
from dimpipe.io.files import no_rows
from dimpipe.io.parts import room_of_each, rounds, threads_fitting
from dimpipe.io.prefetch import DECODING_SHARE, SHORT_FILE, threads_for
from dimpipe.io.request import Request, placeholder_labels, spare_memory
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
from dimpipe.io.tables.summaries import find_suspects
from dimpipe.storage.scratch import ScratchFile, ScratchFolder, Unparsed
from dimpipe.storage.source import Loader, Source, Tile, Wrapped
from dimpipe.units import MB, counted

SMALLEST_PIECE, LARGEST_PIECE = 1 * MB, 16 * MB
"""The limits on the bytes of text that are parsed at once."""
# A piece should stay in the processor's cache, but hold many rows.
_USUAL_PIECE, _PIECE_PER_COLUMN = 2 * MB, 100
# Memory for each byte parsed: a one-digit cell is two bytes, but eight in Arrow and eight in NumPy.
_BYTES_PER_BYTE = 12
# With less text than this, or a smaller budget, Numba costs more than its loop saves.
_LEAST_COMPILED_BYTES, _LEAST_COMPILED_MEMORY = 400 * MB, 6 * NUMBA_BYTES


@dataclass(frozen=True)
class _Rows:
    """The rows that have been parsed."""

    work: Work
    parts: list[Parsed]
    below: Above
    source: Source
    lines: ParsedLines
    threads: int

    @property
    def share(self) -> float:
        """How much of the file they are: less than 1 if a plan stopped early."""
        return self.parts[0].share

    @property
    def notices(self) -> list[str]:
        return [notice for part in self.parts for notice in part.notices]


def read_csv(
    path: Path,
    request: Request,
    name: str = "",
    sheet: ScratchFile | None = None,
    earlier: list[Parser] | None = None,
) -> Dataset:
    """Read a text table. For a copy of a `sheet`, messages give its workbook's `name`.

    `earlier` keeps the parser of the last file that this same request read, to be used again.
    """
    name, options = name or str(path), request.options
    rows, notices = _samples(path, name, request, sheet, [] if earlier is None else earlier)
    parser, text_columns = rows.work.parser, rows.below.text
    roles, columns = parser.roles, parser.columns
    labels = labels_of(rows.work, rows.parts, rows.threads)
    pa.default_memory_pool().release_unused()
    if "target" in labels.keys() - request.optional and request.labels_only in ("", "target"):
        _check_target(labels["target"], columns[roles.labels["target"]].name, rows.lines)

    notices = [*(f"{name}: {one}" for one in parser.dialect.notices), *roles.notices, *notices]
    if options.skip_footer:
        notices.append(f"{name}: {counted(options.skip_footer, 'line')} at the end skipped.")
    height, width = round(rows.lines.height / rows.share), len(roles.features)
    source: Source = _LineNumbered(rows.source, rows.lines)
    if rows.share < 1:
        labels = {one: placeholder_labels(request, one, labels[one], height) for one in labels}
        notices.append(f"{name}: rows are estimated from its start.")
        source, start = Unparsed(name, (height, max(width, 1)), FLOAT64), source
        source.start = start
    pieces = sum(len(part.stretch.heights) for part in rows.parts)
    # Of the threads' buffers, about one piece's stay with the process. What a plan counts must not
    # jump with the budget, or a job could be refused for having more memory.
    text_bytes = pieces * max(part.longest for part in rows.parts) / rows.share
    piece = max(parser.file.piece_bytes, _USUAL_PIECE)
    source.reader_bytes = round(_BYTES_PER_BYTE * min(piece, text_bytes))
    source.reader_bytes += _room_for_numba(parser.file.path, request)
    data = table_dataset(source, columns, roles, **dataset_fields(labels, request))
    numbers = [at for at in roles.features if at not in text_columns]
    if text_columns:
        if options.categorical != "auto":
            text = [columns[at].name for at in sorted(text_columns)]
            notices.append(left_out_as_text(name, text))
        data = data.select_columns(np.flatnonzero(np.isin(roles.features, numbers)))
    others = other_columns(columns, numbers)
    kinds = {column: columns[at].annotation_kind for column, at in others.items()}
    again = partial(_read_again, path.absolute(), replace(request, own_room=None), name, sheet)
    unread = Annotations.lazy(kinds, again)
    data = replace(data, source_obs=unread | data.source_obs, notices=tuple(notices))
    return oriented(data, request)


def _samples(
    path: Path, name: str, request: Request, sheet: ScratchFile | None, last: list[Parser]
) -> tuple[_Rows, list[str]]:
    """Parse a table. Totals are left out, and it is judged again, since they may have misled."""
    options, notices = request.options, list[str]()
    sniffed = sniff(path, name, options, stated_extent(path, name, request), request.dialects)
    if last and last[0].columns is sniffed.columns:
        parser = last[0].of(replace(last[0].file, path=path.absolute(), name=name, dialect=sniffed))
    else:
        parser = _parser(path, name, request, sheet, sniffed)
        last[:] = [parser]
    known: dict[Span, Parsed] = {}
    while True:
        rows = _parse(parser, request, known)
        inner, found, at_foot = _without_totals(rows, request)
        notices = list(dict.fromkeys([*notices, *found, *rows.notices]))
        if inner == sniffed.extent:
            rows.lines.at_hand.clear()
            return rows, notices
        if inner.skipped == sniffed.extent.skipped and (inner.stop or 0) >= sniffed.sampled:
            sniffed = replace(sniffed, extent=inner)
        else:
            if request.dialects[0] is sniffed:
                request.dialects.clear()
            sniffed = sniff(path, name, options, inner, request.dialects)
        earlier, parser = parser, _parser(path, name, request, sheet, sniffed)
        known = _still_known(known, rows, inner, at_foot) if parser.way == earlier.way else {}
        del rows


def _still_known(
    known: dict[Span, Parsed], rows: _Rows, inner: Extent, at_foot: int
) -> dict[Span, Parsed]:
    """The outcomes that still hold without the totals, so many of which were the last rows."""
    if not at_foot:
        return known
    still = {span: one for span, one in known.items() if one.lies_above(inner.stop)}
    for span, one in known.items():
        if one.values is rows.parts[-1].values and (shorter := one.without_last(at_foot)):
            still[span] = shorter
    return still


def _parser(
    path: Path, name: str, request: Request, sheet: ScratchFile | None, sniffed: Dialect
) -> Parser:
    columns, options = _in_known_case(sniffed, request), request.options
    roles = with_keys(name, assign_roles(name, columns, request), columns, request)
    dialect, size = replace(sniffed, columns=columns), piece_bytes(len(columns))
    file = TextFile(path.absolute(), name, dialect, options.encoding, size, sheet)
    compiled = _room_for_numba(path, request) == NUMBA_BYTES and not request.planning
    return Parser(file, with_annotations(roles, columns, request), options, compiled)


def _room_for_numba(path: Path, request: Request) -> int:
    """It grows with the budget, and no faster, so that more memory never leaves a job less."""
    if path.stat().st_size * request.files < _LEAST_COMPILED_BYTES:
        return 0
    return min(max(current().memory - _LEAST_COMPILED_MEMORY + NUMBA_BYTES, 0), NUMBA_BYTES)


def _without_totals(rows: _Rows, request: Request) -> tuple[Extent, list[str], int]:
    """The extent of the samples, with notices, and how many rows it leaves out at the foot."""
    parser, options = rows.work.parser, request.options
    if rows.share < 1:
        return parser.dialect.extent, [], 0
    tally = tally_of(rows.parts, len(parser.features))
    suspects = find_suspects(tally, rows.source, like_rows=not options.transpose)
    if rows.below.edge_fault and not any(one.certain for one in suspects):
        raise DataError(rows.below.edge_fault)
    inner, notices = judge_edges(suspects, rows.lines, options)
    if rows.below.edge_fault and inner == parser.dialect.extent:
        raise DataError(rows.below.edge_fault)
    shorter = inner.stop != parser.dialect.extent.stop
    return inner, notices, sum(one.count for one in suspects if shorter and not one.at_head)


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


def piece_bytes(width: int) -> int:
    wanted = max(_USUAL_PIECE, _PIECE_PER_COLUMN * width)
    affordable = int(DECODING_SHARE * spare_memory() / (2 * _BYTES_PER_BYTE))
    return min(wanted, max(affordable, SMALLEST_PIECE), LARGEST_PIECE)


def parsing_threads(piece: int) -> int:
    """How many tasks a process may run at once. A task's last piece is up to twice as long."""
    return threads_fitting(2 * _BYTES_PER_BYTE * piece)


def _parse(parser: Parser, request: Request, known: dict[Span, Parsed]) -> _Rows:
    """Parse the spans that are not `known` already."""
    file, dialect, available = parser.file, parser.dialect, capacity()
    size, threads = file.path.stat().st_size, parsing_threads(file.piece_bytes)
    cuts: list[Span] = [(dialect.bytes_above, None)]
    shared_out = size >= SHORT_FILE and not request.planning
    if shared_out and can_seek(file.path, file.encoding):
        slots, stop = threads * available.workers, dialect.extent.stop or size
        cuts = spans(size, dialect.bytes_above, stop, file.piece_bytes, slots, rounds(threads))
    room = room_of_each(request, len(cuts)) if shared_out else request.room
    work = Work(parser, request, room)
    kept = isinstance(room.folder, ScratchFolder) and room.folder.kept and file.sheet is None
    if kept and _BYTES_PER_BYTE * size > room.memory:
        options = request.options.model_dump(mode="json")
        work = replace(work, key=digest((str(file.path), parser.way, options, dialect.extent.stop)))
    if len(cuts) == 1 and not (shared_out and available.cluster):
        pool = threads_for(_BYTES_PER_BYTE * file.piece_bytes) if shared_out else 1
        work = replace(work, label=f"parsing {file.path.name}", threads=pool)
    threads = min(threads, len(cuts))
    parts, below = parse_spans(work, cuts, known, threads)
    if not (height := sum(part.height for part in parts)):
        raise no_rows(file.name)
    source = features_of(parts, file.name) if len(parser.features) else None
    lines = ParsedLines(file, [part.stretch for part in parts], height)
    if last := parts[-1].last_piece:
        lines.at_hand[parts[-1].stretch.start, len(parts[-1].stretch.heights) - 1] = last
    return _Rows(work, parts, below, source or no_features(file.name, height), lines, threads)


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
