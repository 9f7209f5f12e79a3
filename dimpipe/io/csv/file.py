"""A text table's file: yields its pieces, and reads one again to place and explain a fault."""

import csv
import re
from bisect import bisect_right
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dimpipe.errors import DataError
from dimpipe.io.csv.cells import THOUSANDS, is_number
from dimpipe.io.csv.dialect import Dialect
from dimpipe.io.csv.footer import MOST_NOTES, filled_lines
from dimpipe.io.csv.lines import Piece, pieces, wrong_encoding
from dimpipe.io.csv.separators import Row, rows_of
from dimpipe.io.tables.summaries import EDGE_ROWS
from dimpipe.storage.scratch import ScratchFile
from dimpipe.units import counted


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    dialect: Dialect
    encoding: str
    piece_bytes: int
    sheet: ScratchFile | None = None
    """If the file is a scratch copy of a workbook's sheet, this keeps it from being deleted."""

    def pieces(self, label: str = "") -> Generator[Piece, None, None]:
        start, last = self.dialect.bytes_above, self.dialect.extent.last
        lines = None if last is None else last - self.dialect.lines_above
        size = self.piece_bytes
        return pieces(self.path, size, self.encoding, start=start, lines=lines, label=label)

    def rows(self, piece: int, strict: bool = False) -> Iterator[Row]:
        """The rows of one piece, with their line numbers. Slow, and only for messages."""
        line, found = self.dialect.lines_above, self.pieces()
        for earlier in islice(found, piece):
            line += len(earlier.text.splitlines())
        lines = map(bytes.decode, next(found).text.splitlines(keepends=True))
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

    def lines_below(self, line: int) -> int:
        """The `skip_footer` that would make this line the last."""
        return sum(number > line for number in filled_lines(self.path, self.encoding))

    def check_rows(self, piece: Piece, strict: bool = False) -> None:
        """Refuse any row of a piece that has the wrong number of cells."""
        width = len(self.dialect.columns)
        for row, (line, cells) in enumerate(self.rows(piece.number, strict)):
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
        line, cells = next(islice(self.rows(piece.number), row, None))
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
        if words and piece.number == 0 and row < EDGE_ROWS:
            extent = self.dialect.extent
            skipped = [*range(1, extent.above + 1), *sorted(extent.skipped), line]
            return (
                f' If the row is no data, "skip_rows" passes it: set "skip_rows: {line - 1}" if it '
                f'names the columns, or "skip_rows: {skipped}" to leave out only this one.'
            )
        if not piece.last:
            return ' If the table ends above it, set "skip_footer".' if words else ""
        count = self.lines_below(line - 1)
        advice = f' If the table ends above it, set "skip_footer: {count}".'
        return advice if row and (words or count <= MOST_NOTES) else ""


@dataclass(frozen=True)
class ParsedLines:
    """Finds the line of a row that has been parsed."""

    file: TextFile
    starts: list[int]
    """The first row of each piece."""
    height: int

    def line(self, row: int) -> int:
        piece = bisect_right(self.starts, row) - 1
        return next(islice(self.file.rows(piece), row - self.starts[piece], None))[0]

    def place(self, row: int) -> str:
        return self.file.place(self.line(row))
