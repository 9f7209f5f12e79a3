"""A text table's file: its pieces, and the line behind any fault in one."""

import csv
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dimpipe.errors import DataError
from dimpipe.io.csv.cells import THOUSANDS
from dimpipe.io.csv.dialect import Dialect
from dimpipe.io.csv.lines import Piece, pieces, wrong_encoding
from dimpipe.io.csv.separators import Row, rows_of
from dimpipe.storage.scratch import ScratchFile
from dimpipe.units import counted


@dataclass(frozen=True)
class Text:
    path: Path
    name: str
    dialect: Dialect
    encoding: str
    piece_bytes: int
    sheet: ScratchFile | None = None
    """Keeps the file, if it is a copy of a workbook's sheet, whose lines are called rows."""

    def pieces(self, label: str = "") -> Generator[Piece, None, None]:
        start = self.dialect.bytes_above
        return pieces(self.path, self.piece_bytes, self.encoding, start=start, label=label)

    def rows(self, piece: int, strict: bool = False) -> Iterator[Row]:
        """Those of one piece, slowly, with their lines. Only faults need them."""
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

    def place(self, piece: int, row: int) -> str:
        line, _ = next(islice(self.rows(piece), row, None))
        return f"{'row' if self.sheet else 'line'} {line:,}"

    def check_rows(self, number: int, strict: bool = False) -> None:
        width = len(self.dialect.columns)
        for line, cells in self.rows(number, strict):
            if len(cells) != width:
                raise DataError(
                    f"{self.name}, line {line:,}: the row has {counted(len(cells), 'cell')}, "
                    f"and others have {width:,}. Complete or remove it; or, if the "
                    "file was cut short, copy it again."
                )

    def not_a_number(self, number: int, row: int, at: int, cell: str) -> DataError:
        remedy = 'Correct it, list it under "missing_values", or "exclude" the column.'
        if re.fullmatch(f"[-+0-9.,{THOUSANDS}]*[.,][0-9]+", cell.strip()):
            remedy = (
                f'The decimal mark is taken to be "{self.dialect.decimal}". Set "decimal" under '
                '"input", which also allows the other mark between thousands, or correct the cell.'
            )
        return DataError(
            f'{self.name}, {self.place(number, row)}, column "{self.dialect.columns[at].name}": '
            f'"{" ".join(cell.split())[:60]}" is not a number. {remedy}'
        )
