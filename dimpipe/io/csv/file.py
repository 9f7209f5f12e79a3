"""A text table's file: yields its pieces, and reads one again to place and explain a fault."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.errors import DataError
from dimpipe.io.csv.cells import THOUSANDS, is_number
from dimpipe.io.csv.dialect import Dialect
from dimpipe.io.csv.footer import MOST_NOTES, filled_line_ends
from dimpipe.io.csv.lines import Piece, count_lines, line_ends, pieces, wrong_encoding
from dimpipe.io.csv.separators import Row, rows_of
from dimpipe.io.csv.splitting import Span, row_start
from dimpipe.io.tables.summaries import EDGE_ROWS
from dimpipe.storage.scratch import ScratchFile
from dimpipe.units import counted

# Of a piece's length, this share is read to find where a row starts.
_REACHES_IN_A_PIECE = 128


@dataclass(frozen=True)
class Stretch:
    """Whole rows of a file, which one task parses."""

    start: int = 0
    stop: int | None = None
    line: int = 0
    """The lines above it."""
    piece_bytes: int = 0
    last: bool = False
    heights: tuple[int, ...] = ()
    """Once it is parsed, the rows of each piece."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    """Absolute, since a worker may have another working directory."""
    name: str
    dialect: Dialect
    encoding: str
    piece_bytes: int
    sheet: ScratchFile | None = None
    """If the file is a scratch copy of a workbook's sheet, this keeps it from being deleted."""

    def stretch(self, span: Span, line: int) -> Stretch:
        """The whole rows that a span stands for, below so many lines."""
        start, stop = span
        end, reach = self.dialect.extent.stop, max(self.piece_bytes // _REACHES_IN_A_PIECE, 2)
        if start != self.dialect.bytes_above:
            start = row_start(self.path, start, self.dialect.separator, reach)
        if stop is not None:
            stop = row_start(self.path, stop, self.dialect.separator, reach)
        if stop is None or stop >= (end or self.path.stat().st_size):
            return Stretch(min(start, end or start), end, line, self.piece_bytes, last=True)
        return Stretch(start, stop, line, self.piece_bytes)

    def pieces(self, stretch: Stretch, **options: Any) -> Generator[Piece, None, None]:
        start, stop, line = stretch.start, stretch.stop, stretch.line
        size = stretch.piece_bytes
        try:
            for one in pieces(self.path, size, self.encoding, start=start, stop=stop, **options):
                lines, last = count_lines(one.text), one.last and stretch.last
                yield Piece(one.start, one.text, one.quotes, one.share, last, line, lines)
                line += lines
        except DataError as error:
            raise DataError(str(error).replace(str(self.path), self.name)) from None

    def is_first(self, piece: Piece) -> bool:
        return piece.start == self.dialect.bytes_above

    def rows(self, piece: Piece, strict: bool = False) -> Iterator[Row]:
        """The rows of a piece, with their line numbers. Slow, and only for messages."""
        line, lines = piece.line, map(bytes.decode, piece.text.splitlines(keepends=True))
        try:
            for row in rows_of(lines, self.dialect.separator, line, strict):
                line = row[0]
                yield row
        except UnicodeError:
            raise wrong_encoding(f"{self.name}, after line {line:,}", self.encoding) from None
        except csv.Error as error:
            raise DataError(
                f"{self.name}, line {line + 1:,}: a quote is not closed ({error}). Close it; or, "
                "if the file was cut short, copy it again."
            ) from None

    def place(self, line: int) -> str:
        return f"row {line:,}" if self.sheet else f"line {line:,}"

    def lines_below(self, byte: int) -> int:
        """The `skip_footer` that would end the table at this byte."""
        return sum(1 for _ in filled_line_ends(self.path, self.encoding, byte))

    def check_rows(self, piece: Piece, strict: bool = False) -> None:
        """Refuse any row of a piece that has the wrong number of cells."""
        width = len(self.dialect.columns)
        for row, (line, cells) in enumerate(self.rows(piece, strict)):
            if len(cells) == width:
                continue
            remedy = "Complete or remove it; or, if the file was cut short, copy it again."
            if self.dialect.separator == "\t" and sum(map(bool, cells)) == width:
                remedy = 'If tabs only align the columns, set "separator: space" under "input".'
            raise DataError(
                f"{self.name}, line {line:,}: the row has {counted(len(cells), 'cell')}, and "
                f"others have {width:,}. {remedy}{self._skipping(piece, row, line, cells)}"
            )

    def not_a_number(self, piece: Piece, row: int, at: int, cell: str) -> DataError:
        line, cells = next(islice(self.rows(piece), row, None))
        column = self.dialect.columns[at]
        remedy = 'Correct it, list it under "missing_values", or "exclude" the column.'
        if re.fullmatch(f"[-+0-9.,{THOUSANDS}]*[.,][0-9]+", cell.strip()):
            remedy = (
                f'The decimal mark is taken to be "{self.dialect.decimal}". Set "decimal" under '
                '"input", which also allows the other mark between thousands, or correct the cell.'
            )
        elif at == 0 and column.distinct:
            remedy += ' If it names the rows, make it the "id".'
        elif cell.strip():
            remedy += ' If it holds codes, list it under "categorical".'
        return DataError(
            f'{self.name}, {self.place(line)}, column "{column.name}": '
            f'"{" ".join(cell.split())[:60]}" is not a number. '
            f"{remedy}{self._skipping(piece, row, line, cells)}"
        )

    def _skipping(self, piece: Piece, row: int, line: int, cells: list[str]) -> str:
        """Advice on leaving out a faulty row, if it may lie above or below the data."""
        if len(cells) == len(columns := self.dialect.columns):
            cells = [cell for cell, at in zip(cells, columns, strict=True) if at.kind == "number"]
        words = 2 * sum(map(is_number, cells)) < sum(map(bool, cells))
        if words and self.is_first(piece) and row < EDGE_ROWS:
            extent = self.dialect.extent
            skipped = [*range(1, extent.above + 1), *sorted(extent.skipped), line]
            return (
                f' If the row is no data, "skip_rows" passes it: set "skip_rows: {line - 1}" if it '
                f'names the columns, or "skip_rows: {skipped}" to leave out only this one.'
            )
        if not piece.last:
            return ' If the table ends above it, set "skip_footer".' if words else ""
        count = self.lines_below(_line_stop(piece, line - 1))
        advice = f' If the table ends above it, set "skip_footer: {count}".'
        return advice if row and (words or count <= MOST_NOTES) else ""


def _line_stop(piece: Piece, line: int) -> int:
    """The byte at which one of a piece's lines ends."""
    ends = np.append(0, np.flatnonzero(line_ends(piece.text)) + 1)
    return piece.start + int(ends[at] if (at := line - piece.line) < len(ends) else len(piece.text))


@dataclass(frozen=True)
class ParsedLines:
    """Finds the line of a row that has been parsed, by reading its piece again."""

    file: TextFile
    stretches: Sequence[Stretch]
    height: int
    at_hand: dict[tuple[int, int], Piece] = field(default_factory=dict)
    """The piece that was read last, by its stretch's start and its number there."""

    def __reduce__(self) -> tuple[type, tuple[TextFile, Sequence[Stretch], int]]:
        return type(self), (self.file, self.stretches, self.height)

    def line(self, row: int) -> int:
        return self._found(row)[1]

    def stop(self, row: int) -> int:
        """The byte at which a row ends."""
        return _line_stop(*self._found(row))

    def place(self, row: int) -> str:
        return self.file.place(self.line(row))

    def _found(self, row: int) -> tuple[Piece, int]:
        for stretch in self.stretches:
            for number, height in enumerate(stretch.heights):
                if row < height:
                    piece = self._piece(stretch, number)
                    if height == piece.lines + (piece.text[-1] not in b"\r\n"):
                        return piece, piece.line + row + 1
                    return piece, next(islice(self.file.rows(piece), row, None))[0]
                row -= height
        raise IndexError("the table has no such row")

    def _piece(self, stretch: Stretch, number: int) -> Piece:
        if (piece := self.at_hand.get((stretch.start, number))) is None:
            piece = next(islice(self.file.pieces(stretch), number, None))
            self.at_hand.clear()
            self.at_hand[stretch.start, number] = piece
        return piece
