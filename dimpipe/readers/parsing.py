"""Parses pieces of a text table with Arrow, and finds the line behind any fault."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dimpipe.core.session import current
from dimpipe.errors import DataError
from dimpipe.numerics.arrays import Array
from dimpipe.readers.cells import FALSE, MINUS, THOUSANDS, TRUE, column_of
from dimpipe.readers.dialect import Dialect, Row, rows_of, single_spaced
from dimpipe.readers.lines import Piece, pieces, wrong_encoding
from dimpipe.readers.options import Input
from dimpipe.readers.table import Roles
from dimpipe.store.spool import ScratchFile
from dimpipe.units import MB, counted

_FLOAT = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"
_TOTALS = re.compile(
    rb'(?i)[\t ,;|"]*((?:grand )?totals?|sum|summe|gesamt|mean|average):?"?[\t,;|]'
)
# Arrow's threads each take a block, which must hold a whole row and should hold many.
_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN = 2 * MB, 2000


@dataclass(frozen=True)
class Text:
    """A table's file, and how to go through its rows."""

    path: Path
    name: str
    dialect: Dialect
    encoding: str
    piece_bytes: int
    sheet: ScratchFile | None = None
    """Keeps the file, if it is a copy of a workbook's sheet, whose lines are called rows."""

    def pieces(self, label: str = "") -> Iterator[Piece]:
        start = self.dialect.bytes_above
        return pieces(self.path, self.piece_bytes, self.encoding, start=start, label=label)

    def rows(self, piece: int, strict: bool = False) -> Iterator[Row]:
        """Those of one piece, slowly, with their lines. Only faults need them."""
        line, found = self.dialect.lines_above, self.pieces()
        for earlier in islice(found, piece):
            line += len(bytes(earlier.text).splitlines())
        lines = bytes(next(found).text).splitlines(keepends=True)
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


class Parser:
    """Arrow converts cells as it parses. A piece that it refuses is tidied and converted here."""

    def __init__(self, text: Text, roles: Roles, options: Input) -> None:
        self.text, self.roles, self.options, self.dialect = text, roles, options, text.dialect
        self.columns = self.dialect.columns
        self.undecided = {at for at in roles.features if self.columns[at].kind == "empty"}
        self.worded: set[int] = set()
        """Columns that began empty and then turned out to hold text."""
        self.notices: list[str] = []
        separator = re.escape(self.dialect.separator.encode())
        self._blank = re.compile(rb'(?<![^\r\n])(?:[%s \t]|"")++(?![^\r\n])' % separator)

    def parse(self, piece: Piece, number: int) -> tuple[list[Array], dict[str, Any]]:
        """Blocks of features, and a column for each label."""
        text: Any = self._without_totals(piece.text) if piece.last else piece.text
        if piece.quotes % 2:  # Arrow would take the rest of the piece for one cell
            self._check_rows(number, strict=True)
        if self.dialect.separator == " ":
            text = b"\n".join(map(single_spaced, bytes(text).splitlines()))
        try:
            table = self._table(text, piece, typed=True)
            blocks = self._blocks(table)
            gaps = all(table[str(at)].null_count for at in self._numeric())
            blank = gaps and any(np.isnan(block).all(axis=1).any() for block in blocks)
        except pa.ArrowInvalid:
            blank = True
        if blank:
            table = self._tidied(self._blank.sub(b"", text), piece, number)
            blocks = self._blocks(table)
        self.undecided -= {at for at in self.undecided if table[str(at)].null_count < len(table)}
        return blocks, {label: table[str(at)] for label, at in self.roles.labels.items()}

    def _without_totals(self, text: memoryview) -> memoryview:
        """A spreadsheet's last rows may sum up the others, each under a word of its own."""
        start = max(len(text) - _BLOCK_BYTES, 0)
        tail = bytes(text[start:]).rstrip(b"\r\n\t ,;|")
        line = max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1
        found = _TOTALS.match(tail, line) if line else None
        if found is None or found[1] in tail[:line]:
            return text
        self.notices.append(f'{self.text.name}: the summary "{found[1].decode()}" is left out.')
        return self._without_totals(text[: start + line])

    def _numeric(self) -> list[int]:
        return [at for at in self.roles.features if at not in self.worded]

    def _table(self, text: Any, piece: Piece, *, typed: bool) -> Any:
        types = {str(at): pa.string() for at in (*self._numeric(), *self.roles.labels.values())}
        for at in self._numeric() if typed else ():
            types[str(at)] = pa.bool_() if self.columns[at].kind == "flag" else pa.float64()
        if not len(text):
            return pa.schema(types).empty_table()
        block = max(_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * len(self.columns))
        return pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(
                column_names=[str(at) for at in range(len(self.columns))],
                block_size=min(block, len(text) + 1) if typed else len(text) + 1,
                use_threads=current().threads > 1,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.separator, newlines_in_values=piece.quotes > 0
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=self.dialect.missing,
                decimal_point=self.dialect.decimal,
            ),
        )

    def _blocks(self, table: Any) -> list[Array]:
        if not self.roles.features:
            return [np.empty((len(table), 0))]
        if self.worded or pa.bool_() in table.schema.types:
            nothing = pa.nulls(len(table), pa.float64())
            columns = [
                nothing if at in self.worded else table[str(at)].cast(pa.float64())
                for at in self.roles.features
            ]
            table = pa.table(columns, [str(at) for at in self.roles.features])
        batches = table.select(range(len(self.roles.features))).to_batches()
        blocks = [batch.to_tensor(null_to_nan=True).to_numpy() for batch in batches if len(batch)]
        if codes := self.options.missing_numbers:
            return [np.where(np.isin(block, codes), np.nan, block) for block in blocks]
        return blocks

    def _tidied(self, text: bytes, piece: Piece, number: int) -> Any:
        try:
            table = self._table(text, piece, typed=False)
        except pa.ArrowInvalid as error:
            self._check_rows(number)
            raise DataError(f"{self.text.name} is not a table ({error}). Check it.") from None
        columns, faults = dict(zip(table.column_names, table.columns, strict=True)), []
        for at in self._numeric():
            cells = self._plain(columns[str(at)], self.columns[at].kind == "flag")
            bad = pc.index(pc.match_substring_regex(cells, _FLOAT), False).as_py()
            if bad < 0:
                columns[str(at)] = cells.cast(pa.float64())
            elif at in self.undecided and self._is_text(cells):
                self.worded.add(at)
                self.undecided.remove(at)
            else:
                faults.append((bad, at, columns[str(at)][bad].as_py()))
        if faults:
            raise self._not_a_number(number, *min(faults))
        return pa.table(columns)

    def _plain(self, cells: Any, flags: bool) -> Any:
        """Numbers as Arrow reads them, null for gaps, and anything else left unreadable."""
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, pa.array(self.dialect.missing)), None, cells)
        for words, digit in ((TRUE, "1"), (FALSE, "0")) if flags else ():
            cells = pc.if_else(pc.is_in(cells, pa.array(words)), digit, cells)
        cells = pc.replace_substring(cells, MINUS, "-")
        mark = self.dialect.decimal
        other = ".,".replace(mark, "")
        between = f"[{THOUSANDS}{other if self.options.decimal else ''}]"
        grouped = f"^[-+]?[1-9][0-9]{{0,2}}({between}[0-9]{{3}})+([{mark}][0-9]*)?$"
        joined = pc.replace_substring_regex(cells, between, "")
        cells = pc.if_else(pc.match_substring_regex(cells, grouped), joined, cells)
        return pc.replace_substring(pc.replace_substring(cells, other, "?"), mark, ".")

    def _is_text(self, cells: Any) -> bool:
        return column_of("", cells.drop_null()[:1000].to_pylist(), ()).kind in ("text", "flag")

    def _check_rows(self, number: int, strict: bool = False) -> None:
        for line, cells in self.text.rows(number, strict):
            if len(cells) != len(self.columns):
                raise DataError(
                    f"{self.text.name}, line {line:,}: the row has {counted(len(cells), 'cell')}, "
                    f"and others have {len(self.columns):,}. Complete or remove it; or, if the "
                    "file was cut short, copy it again."
                )

    def _not_a_number(self, number: int, row: int, at: int, cell: str) -> DataError:
        remedy = 'Correct it, list it under "missing_values", or "exclude" the column.'
        if re.fullmatch(f"[-+0-9.,{THOUSANDS}]*[.,][0-9]+", cell.strip()):
            remedy = (
                f'The decimal mark is taken to be "{self.dialect.decimal}". Set "decimal" under '
                '"input", which also allows the other mark between thousands, or correct the cell.'
            )
        return DataError(
            f'{self.text.name}, {self.text.place(number, row)}, column "{self.columns[at].name}": '
            f'"{" ".join(cell.split())[:60]}" is not a number. {remedy}'
        )
