"""Parses the pieces of a text table."""

import copy
import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError
from dimpipe.io.csv.cells import FALSE, MINUS, THOUSANDS, TRUE, column_of
from dimpipe.io.csv.file import TextFile
from dimpipe.io.csv.footer import MOST_NOTES, table_end
from dimpipe.io.csv.lines import Piece
from dimpipe.io.csv.separators import rows_of, single_spaced
from dimpipe.io.options import Input
from dimpipe.io.tables.arrow import from_texts, numbers
from dimpipe.io.tables.roles import Roles
from dimpipe.io.tables.summaries import EDGE_ROWS

_FLOAT = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"
# A last line with no end, right under a row, that starts as a cell does: the file may be cut short.
_CUT_SHORT = re.compile(rb"""[^\r\n](\r\n|\r|\n)[-+.\w"'\x80-\xff][^\r\n]*+\Z""")
# Arrow's work for each column of each piece outweighs that for the cells in a table this wide.
_WIDE = 500


@dataclass(frozen=True)
class ParsedPiece:
    features: Array
    labels: dict[str, Any]
    """An Arrow column for each."""


@dataclass(frozen=True)
class Above:
    """All that the text above a place has to do with how the text below it is parsed."""

    lines: int
    undecided: frozenset[int]
    text: frozenset[int]
    edge_fault: str

    def followed_by(self, before: Self, after: Self) -> Self:
        """This, and then the lines that led from `before` to `after`."""
        lines, undecided = self.lines + after.lines - before.lines, self.undecided & after.undecided
        fault = after.edge_fault if after.edge_fault != before.edge_fault else ""
        return type(self)(lines, undecided, self.text | after.text, self.edge_fault or fault)


class Parser:
    """Turns pieces of text into features and labels.

    The loop in `plain.py` is tried first, if `compiled`, and then Arrow's typed parser. A piece
    that both refuse is parsed as text and cleaned up.
    """

    def __init__(self, file: TextFile, roles: Roles, options: Input, compiled: bool) -> None:
        self.file, self.roles, self.options, self.compiled = file, roles, options, compiled
        self.dialect, self.columns = file.dialect, file.dialect.columns
        self.features = np.array(roles.features, np.intp)
        self.undecided = {at for at in roles.features if self.columns[at].kind == "empty"}
        """Columns that have been empty so far, and may yet hold numbers or text."""
        self.text_columns: frozenset[int] = frozenset()
        """Columns that began empty and then turned out to hold text."""
        self.notices: list[str] = []
        self.ended = False
        """Whether the table has ended, though the file may go on."""
        self.edge_fault = ""
        """A word in a first or last row, read as a gap. It may be the label of a row of totals."""
        separator = re.escape(self.dialect.separator.encode())
        self._blank_line = re.compile(rb'(?<![^\r\n])(?:[%s \t]|"")++(?![^\r\n])' % separator)
        self._gap = re.compile(rb'\n(?:[%s \t\r]|"")*+\n|\r\r' % separator)
        span = range(min(roles.features, default=0), max(roles.features, default=0) + 1)
        self._span = span
        self._wide = (
            len(span) >= _WIDE
            and len(self.features) > len(span) / 4
            and not any(at in span for at in roles.labels.values())
        )

    @property
    def way(self) -> tuple[Any, ...]:
        """Given the same options, parsers that agree in this make the same of any row."""
        kinds, dialect = [column.kind for column in self.columns], self.dialect
        return self.roles.features, self.roles.labels, kinds, dialect.separator, dialect.decimal

    def above(self, lines: int | None = None) -> Above:
        """What it has found, in so many lines of the file or else in those above the data."""
        lines = self.dialect.lines_above if lines is None else lines
        return Above(lines, frozenset(self.undecided), self.text_columns, self.edge_fault)

    def of(self, file: TextFile) -> Self:
        """A parser for another file with the same columns."""
        parser = copy.copy(self)
        notices = (one.replace(self.file.name, file.name, 1) for one in self.roles.notices)
        parser.file, parser.dialect = file, file.dialect
        parser.roles = replace(self.roles, notices=tuple(notices))
        return parser

    def under(self, above: Above) -> Self:
        """A parser for the text that follows."""
        parser = copy.copy(self)
        parser.undecided, parser.text_columns = set(above.undecided), above.text
        parser.edge_fault, parser.notices = above.edge_fault, []
        return parser

    def attempt(self, piece: Piece) -> tuple[Piece, bytes, ParsedPiece | None]:
        """A piece, the text of its rows, and their values or None. Safe on any thread."""
        text = single_spaced(piece.text) if self.dialect.separator == " " else piece.text
        try:
            parsed = self._by_loop(piece, text) if self.compiled else None
            parsed = parsed or (self._in_one_column(text) if self._wide else None)
            parsed = parsed or self._parsed(self._table(text, typed=True))
        except pa.ArrowInvalid:
            return piece, text, None
        # Arrow reads a line of separators alone as a row of NaN, but it is no row.
        suspects = parsed.features[np.isnan(parsed.features[:, :1]).all(axis=1)]
        if np.isnan(suspects).all(axis=1).any() and self._blank_line.search(text):
            return piece, text, None
        return piece, text, parsed

    def finish(self, piece: Piece, text: bytes, parsed: ParsedPiece | None) -> ParsedPiece:
        """An attempt's values, parsed the slow way if it failed. Call it in the file's order."""
        if parsed is None and (table := self._above_footer(piece, text)):
            self.ended = True
            piece = replace(piece, text=table, quotes=table.count(b'"'), last=True)
            piece, text, parsed = self.attempt(piece)
        if piece.quotes % 2:  # Arrow would take the rest of the piece for one cell
            self.file.check_rows(piece, strict=True)
        if parsed is None:
            parsed = self._parsed(self._tidied(self._blank_line.sub(b"", text), piece))
        if self.undecided:
            filled = ~np.isnan(parsed.features).all(axis=0)
            self.undecided -= set(self.features[filled].tolist())
        return parsed

    def _above_footer(self, piece: Piece, text: bytes) -> bytes | None:
        """The text of a piece up to the end of the table, if that comes before the piece's."""
        gap = self._gap.search(text)
        if not (gap or piece.last) or self.options.skip_footer == 0:
            return None
        lines = text.splitlines(keepends=True)
        # Python is slow, so it starts just above the first place where the table might end.
        first = len(text[: gap.start()].splitlines()) if gap else len(lines)
        first = max(min(first, len(lines) - MOST_NOTES) - 3, 0)
        first *= not sum(line.count(b'"') for line in lines[:first]) % 2
        try:
            decoded = (line.decode(errors="replace") for line in lines[first:])
            rows = list(rows_of(decoded, self.dialect.separator, first, strict=True))
        except csv.Error:
            return None
        whole = piece.last and not _CUT_SHORT.search(b"".join(lines[-3:]))
        end = table_end(rows, [column.name for column in self.columns], last=whole)
        if end is None:
            return None
        note = " ".join(" ".join(rows[end][1]).split())[:60]
        self.notices.append(f'{self.file.name}: the lines from "{note}" on are left out.')
        return b"".join(lines[: rows[end - 1][0]])

    def _numeric(self) -> list[int]:
        return [at for at in self.roles.features if at not in self.text_columns]

    def _table(self, text: bytes, *, typed: bool) -> Any:
        """The features and labels as an Arrow table; unless `typed`, all as text."""
        types = dict.fromkeys(self.roles.labels.values(), pa.string())
        number, flag = (pa.float64(), pa.bool_()) if typed else (pa.string(), pa.string())
        for at in self._numeric():
            types[at] = flag if self.columns[at].kind == "flag" else number
        return self._read(text, len(self.columns), types)

    def _read(
        self, text: bytes | bytearray, width: int, types: Mapping[int, Any], **parsing: Any
    ) -> Any:
        named = {str(at): kind for at, kind in types.items()}
        if not text:
            return pa.schema(named).empty_table()
        names = list(map(str, range(width)))
        return pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(text), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.separator, newlines_in_values=b'"' in text, **parsing
            ),
            pyarrow.csv.ConvertOptions(
                column_types=named,
                include_columns=list(named),
                null_values=self.dialect.missing,
                decimal_point=self.dialect.decimal,
            ),
        )

    def _parsed(self, table: Any) -> ParsedPiece:
        labels = {label: table[str(at)] for label, at in self.roles.labels.items()}
        if not (len(table) and self.roles.features):
            return ParsedPiece(np.empty((len(table), len(self.features))), labels)
        names = list(map(str, self.roles.features))
        if self.text_columns or pa.bool_() in table.schema.types:
            nothing = pa.nulls(len(table), pa.float64())
            columns = [
                nothing if at in self.text_columns else table[str(at)].cast(pa.float64())
                for at in self.roles.features
            ]
            table = pa.table(columns, names)
        [batch] = table.select(names).combine_chunks().to_batches()
        return ParsedPiece(self._decoded(batch.to_tensor(null_to_nan=True).to_numpy()), labels)

    def _decoded(self, values: Array) -> Array:
        """The values, with NaN for the user's numeric codes of a missing value."""
        codes = self.options.missing_numbers
        return np.where(np.isin(values, codes), np.nan, values) if codes else values

    def _by_loop(self, piece: Piece, text: bytes) -> ParsedPiece | None:
        from dimpipe.io.csv.plain import parse_plain

        dialect, labels = self.dialect, self.roles.labels
        texts, places = sorted(set(labels.values())), np.full(len(self.columns), -1)
        places[self.features] = np.arange(len(self.features))
        if self.text_columns or dialect.decimal != "." or (places[texts] >= 0).any():
            return None
        found = parse_plain(text, piece.lines, dialect.separator, dialect.missing, places, texts)
        if found is None:
            return None
        cells = {label: found[1][texts.index(at)] for label, at in labels.items()}
        return ParsedPiece(self._decoded(found[0]), cells)

    def _in_one_column(self, text: bytes) -> ParsedPiece | None:
        """Parse a wide run of features as one long column, and the cells around it as a table.

        None if the lines cannot be split so, as when a quoted cell holds a separator.
        """
        mark, span = self.dialect.separator.encode(), self._span
        runs, around = [], []
        for line in filter(None, text.splitlines()):
            *before, rest = line.split(mark, span.start)
            run, *after = rest.rsplit(mark, len(self.columns) - span.stop)
            runs.append(run)
            around.append(mark.join([*before, b"0", *after]))  # one cell stands for the run
        lines = bytearray(mark).join([*runs, b""])
        letters = np.frombuffer(lines, np.uint8)
        ends = letters == ord(mark)
        edges = accumulate((len(run) + 1 for run in runs), initial=0)
        if any(np.count_nonzero(ends[start:stop]) != len(span) for start, stop in pairwise(edges)):
            return None
        # Each separator becomes a line end, in place and without the GIL.
        flips = ends.view(np.uint8)
        flips *= ord(mark) ^ ord("\n")
        letters ^= flips
        positions = {
            label: at if at < span.start else at - len(span) + 1
            for label, at in self.roles.labels.items()
        }
        try:
            cells = self._read(lines, 1, {0: pa.float64()}, ignore_empty_lines=False)
            types = dict.fromkeys([span.start, *positions.values()], pa.string())
            table = self._read(b"\n".join(around), len(self.columns) - len(span) + 1, types)
        except pa.ArrowInvalid:
            return None
        if len(table) != len(runs) or len(cells) != len(runs) * len(span):
            return None
        values = numbers(cells[0]).reshape(-1, len(span))
        if not np.array_equal(self.features, span):
            values = values.take(self.features - span.start, axis=1)
        return ParsedPiece(
            self._decoded(values), {one: table[str(at)] for one, at in positions.items()}
        )

    def _tidied(self, text: bytes, piece: Piece) -> Any:
        """Parse every cell as text, and then convert the features or report the first fault."""
        try:
            table = self._table(text, typed=False)
        except pa.ArrowInvalid as error:
            self.file.check_rows(piece)
            raise DataError(f"{self.file.name} is not a table ({error}). Check it.") from None
        columns = dict(zip(table.column_names, table.columns, strict=True))
        faults, only_edges, head = [], True, EDGE_ROWS * self.file.is_first(piece)
        for at in self._numeric():
            cells = self._plain(columns[str(at)], self.columns[at].kind == "flag")
            readable = pc.match_substring_regex(cells, _FLOAT)
            bad = pc.index(readable, False).as_py()
            if bad < 0:
                columns[str(at)] = cells.cast(pa.float64())
            elif at in self.undecided and self._is_text(cells):
                self.text_columns |= {at}
                self.undecided.remove(at)
            else:
                faults.append((bad, at, columns[str(at)][bad].as_py()))
                inner = readable[head : -EDGE_ROWS * piece.last or None]
                only_edges &= pc.index(inner, False).as_py() < 0
                columns[str(at)] = pc.if_else(readable, cells, None).cast(pa.float64())
        if faults:
            self.edge_fault = self.edge_fault or str(self.file.not_a_number(piece, *min(faults)))
            if len(faults) > 1 or not only_edges:
                raise DataError(self.edge_fault)
        return pa.table(columns)

    def _plain(self, cells: Any, flags: bool) -> Any:
        """Cells rewritten as Arrow reads numbers, or null if missing. Words stay unreadable."""
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, from_texts(self.dialect.missing)), None, cells)
        if flags:
            cells = pc.if_else(pc.is_in(cells, from_texts(TRUE)), "1", cells)
            cells = pc.if_else(pc.is_in(cells, from_texts(FALSE)), "0", cells)
        cells = pc.replace_substring(cells, MINUS, "-")
        mark = self.dialect.decimal
        other = ".,".replace(mark, "")
        # The other mark may group thousands only if the user has set the decimal one.
        between = f"[{THOUSANDS}{other}]" if self.options.decimal else f"[{THOUSANDS}]"
        grouped = f"^[-+]?[1-9][0-9]{{0,2}}({between}[0-9]{{3}})+([{mark}][0-9]*)?$"
        joined = pc.replace_substring_regex(cells, between, "")
        cells = pc.if_else(pc.match_substring_regex(cells, grouped), joined, cells)
        return pc.replace_substring(pc.replace_substring(cells, other, "?"), mark, ".")

    def _is_text(self, cells: Any) -> bool:
        return column_of(cells.drop_null()[:1000].to_pylist(), frozenset()).kind in ("text", "flag")
