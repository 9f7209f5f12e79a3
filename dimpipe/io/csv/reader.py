"""CSV and other text tables: parsed once, into memory if small and otherwise to scratch."""

from bisect import bisect_right
from contextlib import closing
from dataclasses import replace
from heapq import nlargest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import FLOAT64
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.csv.cells import stray_word
from dimpipe.io.csv.dialect import sniff
from dimpipe.io.csv.parsing import Parser, TextFile
from dimpipe.io.prefetch import (
    DECODING_SHARE,
    SHORT_FILE,
    prefetch_depth,
    prefetch_map,
    threads_for,
)
from dimpipe.io.request import Request, no_rows, placeholder_labels, spare_memory
from dimpipe.io.tables.labels import collectors
from dimpipe.io.tables.roles import dataset_fields, left_out, oriented, roles_of, with_keys
from dimpipe.storage.flat import flat_source
from dimpipe.storage.scratch import ScratchFile, Spool, Unparsed
from dimpipe.storage.source import Loader, Source, Tile, Wrapped
from dimpipe.units import MB

_SMALLEST_PIECE, _LARGEST_PIECE = 1 * MB, 16 * MB
# A piece should stay in the processor's cache, but hold many rows.
_USUAL_PIECE, _PIECE_PER_COLUMN = 2 * MB, 100
# A cell of one digit takes two bytes as text, and eight as a number, in Arrow and again in a block.
_BYTES_PER_BYTE = 12


def read_text(path: Path, request: Request) -> Dataset:
    return read_table(path, str(path), request)


def read_table(
    path: Path, name: str, request: Request, sheet: ScratchFile | None = None
) -> Dataset:
    options = request.options
    dialect = sniff(path, name, options, request.dialects)
    roles = with_keys(name, roles_of(name, dialect.columns, request), dialect.columns, request)
    size = max(_USUAL_PIECE, _PIECE_PER_COLUMN * len(dialect.columns))
    affordable = int(DECODING_SHARE * spare_memory() / (2 * _BYTES_PER_BYTE))
    size = min(size, max(affordable, _SMALLEST_PIECE), _LARGEST_PIECE)
    alone = request.planning or path.stat().st_size < SHORT_FILE
    threads = 1 if alone else threads_for(_BYTES_PER_BYTE * size)
    text = TextFile(path, name, dialect, options.encoding, size, sheet)
    parser, width = Parser(text, roles, options), len(roles.features)
    spool, starts, share = Spool(request.room, FLOAT64, (width,)), [], 1.0
    labels = collectors(roles.labels, request, dialect.missing, dialect.decimal)
    lengths, pieces = [], text.pieces("" if request.planning else f"parsing {path.name}")
    with closing(pieces), closing(prefetch_map(parser.attempt, pieces, threads)) as attempts:
        for piece, rows_text, attempt in attempts:
            starts.append(spool.length)
            lengths.append(len(piece.text))
            parsed = parser.settle(piece, rows_text, attempt)
            spool.append(parsed.features)
            for label, column in parsed.labels.items():
                labels[label].append(column)
            if not piece.last and request.skips(round(sum(lengths) / piece.share)):
                share = piece.share
                break
    pa.default_memory_pool().release_unused()
    if not spool.length:
        raise no_rows(name)
    found: dict[str, Any] = {label: one.finish() for label, one in labels.items()}
    if "target" in found.keys() - request.optional and request.labels_only in ("", "target"):
        _check_target(found["target"], dialect.columns[roles.labels["target"]].name, text, starts)
    notices = [*dialect.notices, *roles.notices, *parser.notices]
    if share < 1 or not width:
        rows = round(spool.length / share)
        source: Source = Unparsed(name, (rows, max(width, 1)), FLOAT64)
    else:
        source = _LineNumbered(flat_source(spool.finish(), name), text, starts)
    if share < 1:
        found = {
            label: placeholder_labels(request, label, seen, rows) for label, seen in found.items()
        }
        notices.append(f"{name}: rows are estimated from its start.")
    names = np.array([dialect.columns[at].name for at in roles.features], object)
    fields = dataset_fields(found, request)
    data = Dataset(source, names if width else None, notices=tuple(notices), **fields)
    source.reader_bytes = _BYTES_PER_BYTE * sum(nlargest(prefetch_depth(threads), lengths))
    if parser.text_columns:
        text_columns = np.isin(roles.features, list(parser.text_columns))
        notice = left_out(name, names[text_columns].tolist(), "as text or dates")
        data = replace(
            data.select_columns(np.flatnonzero(~text_columns)), notices=(*notices, notice)
        )
    return oriented(data, request)


def _check_target(values: Any, column: str, text: TextFile, starts: list[int]) -> None:
    """One word among measurements would turn each of them into a class."""
    if (row := stray_word(values)) is not None:
        raise DataError(
            f'{text.name}, {_place(text, starts, row)}, column "{column}": "{values[row][:60]}" is '
            'not a number, as the other labels are. Correct it, or list it under "missing_values".'
        )


def _place(text: TextFile, starts: list[int], row: int) -> str:
    piece = bisect_right(starts, row) - 1
    return text.place(piece, row - starts[piece])


class _LineNumbered(Wrapped):
    """Parsed rows that know their lines."""

    def __init__(self, inner: Source, text: TextFile, starts: list[int]) -> None:
        super().__init__(inner)
        self.text, self.starts = text, starts

    def loader(self, tile: Tile) -> Loader:
        return self.inner.loader(tile)

    def describe_row(self, row: int) -> str:
        return _place(self.text, self.starts, row)
