"""Works out from its first lines how a text table is written, and where its header is."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

from dimpipe.errors import DataError, listing
from dimpipe.io.csv.cells import (
    MISSING,
    all_plain,
    all_whole,
    column_of,
    decimal_mark,
    is_number,
    with_name,
)
from dimpipe.io.csv.lines import pieces, wrong_encoding
from dimpipe.io.csv.separators import (
    JUDGED_ROWS,
    SEPARATORS,
    Row,
    find_separator,
    rows_of,
    usual_width,
)
from dimpipe.io.files import no_rows
from dimpipe.io.options import Input
from dimpipe.io.tables.roles import Column
from dimpipe.units import MB, counted

_MOST_LINES, _MOST_SAMPLE_BYTES = 1000, 8 * MB
# Enough text to judge the columns by, and little enough for Python to go through at once.
_SAMPLE_BYTES = 200_000
_READ_BYTES = 2**16

Sizes = list[tuple[int, int]]
"""Pairs of lines and bytes. A sample ends when it has both numbers of any pair."""
_ENOUGH = [(_MOST_LINES, 0), (JUDGED_ROWS, _SAMPLE_BYTES), (12, 2 * MB)]
_GLANCE = [(12, 0)]


@dataclass(frozen=True)
class Dialect:
    """How a text table is written, and what its columns hold."""

    separator: str
    """A space stands for any run of spaces and tabs."""
    decimal: str
    columns: list[Column]
    missing: frozenset[str]
    lines_above: int
    """The lines before the first row of data."""
    bytes_above: int
    notices: tuple[str, ...]


def sniff(path: Path, name: str, options: Input, earlier: list[Dialect]) -> Dialect:
    """The dialect of a file. That of an input's first file is kept in `earlier`.

    A later file is judged from only a few lines, if those agree with the first file.
    """
    if not earlier:
        earlier.append(_judged(path, name, options, _ENOUGH))
        return earlier[0]
    with suppress(DataError):
        glance = _judged(path, name, options, _GLANCE, earlier[0].separator)
        # Integers alone do not show the decimal mark, but beside commas it is a point.
        marked = any(one.kind == "number" and not one.whole for one in glance.columns)
        if _signature(glance) == _signature(earlier[0]) and (marked or glance.separator == ","):
            return replace(glance, columns=earlier[0].columns)
    return _judged(path, name, options, _ENOUGH)


def _signature(dialect: Dialect) -> object:
    """What must agree for two files to count as written in the same way."""
    columns = [(column.name, column.kind, column.limits) for column in dialect.columns]
    return dialect.decimal, dialect.lines_above, columns


def _judged(path: Path, name: str, options: Input, enough: Sizes, separator: str = "") -> Dialect:
    """The dialect that a sample of the first lines shows."""
    lines, sample_end = _sample(path, name, options, enough)
    missing = frozenset((*MISSING, *options.missing_values))
    # numpy.savetxt writes its header as a comment.
    texts = [re.sub("^#+ ", "", line) if line.startswith("#") else line for line in lines]
    separator = separator or SEPARATORS.get(options.separator or "") or find_separator(texts)
    try:
        rows = list(rows_of(texts, separator, options.skip_rows))
    except csv.Error as error:
        raise DataError(
            f"{name} is not a table ({error}). Check its quotes and its name."
        ) from None
    if not rows:
        raise no_rows(name)

    # Guess that one row is a header, to learn what the columns hold and so find the real header.
    width = usual_width(rows)
    full = [cells for _, cells in rows if len(cells) == width]
    by_column: Sequence[Sequence[str]] = list(zip(*(full[1:] or full), strict=True))
    below = [column_of(cells, missing) for cells in by_column]
    header, start = FirstRows(name, rows, below, missing).header_and_start(options.header)
    names = _names(None if header is None else rows[header][1], below, full)
    data = [(line, cells) for line, cells in rows[start:] if len(cells) == width]
    if not data or len(data) != len(full) - 1:  # the guess was wrong
        by_column = list(zip(*(cells for _, cells in data), strict=True)) or [()] * width
        below = [column_of(cells, missing) for cells in by_column]
    columns = [with_name(*parts, missing) for parts in zip(below, names, by_column, strict=True)]

    numeric = [at for at, column in enumerate(columns) if column.kind == "number"]
    numbers = ((line, cells[at]) for line, cells in data for at in numeric if cells[at])
    decimal = options.decimal or decimal_mark(name, separator, numbers)
    above = rows[start - 1][0] if start else options.skip_rows
    bytes_above = sample_end - len("".join(lines[above - options.skip_rows :]).encode())
    notices = []
    titles = start if header is None else header
    if titles:
        notices.append(f"{name}: {counted(titles, 'line')} above the table skipped.")
    if header is None and options.header is None:
        notices.append(f"{name}: no header was found, so columns are named 0, 1 and so on.")
    elif options.header is None and all(map(is_number, names[1:] or names)):
        notices.append(f'{name}: line {above:,} is taken as the header; "header: false" undoes it.')
    return Dialect(separator, decimal, columns, missing, above, bytes_above, tuple(notices))


def _names(header: list[str] | None, columns: list[Column], rows: list[list[str]]) -> list[str]:
    """A name for each column: from the header, or else its position."""
    width, last_is_empty = len(columns), columns[-1].kind == "empty"
    if header is None:
        names = [str(position) for position in range(width)]
        if width > 1 and last_is_empty and not any(cells[-1] for cells in rows):
            names[-1] = ""  # a separator ends each line
        return names
    names = header[:width]
    if len(names) < width and not last_is_empty:
        names.insert(0, "")  # R's write.table gives its row names no header
    return names + [""] * (width - len(names))


def _sample(path: Path, name: str, options: Input, sizes: Sizes) -> tuple[list[str], int]:
    """The first lines after those to skip, and the bytes up to their end."""
    found = pieces(path, _READ_BYTES, options.encoding)
    every = (line for piece in found for line in piece.text.splitlines(keepends=True))
    skipped = sum(map(len, islice(every, options.skip_rows)))
    size = quotes = 0
    lines: list[bytes] = []
    for line in every:
        lines.append(line)
        size += len(line)
        quotes += line.count(b'"')
        enough = any(len(lines) >= count and size >= least for count, least in sizes)
        if (
            (enough and quotes % 2 == 0)
            or len(lines) > 2 * _MOST_LINES
            or size > _MOST_SAMPLE_BYTES
        ):
            break
    try:
        text = b"".join(lines).decode("utf-8-sig")
        up_to_fault = text[: text.find("\0") + 1].encode()  # a NUL shows a wrong encoding
    except UnicodeDecodeError as error:
        up_to_fault = error.object[: error.end]
    if up_to_fault:
        place = f"{name}, line {options.skip_rows + len(up_to_fault.splitlines()):,}"
        raise wrong_encoding(place, options.encoding)
    return io.StringIO(text, newline="").readlines(), skipped + size


@dataclass(frozen=True)
class FirstRows:
    """A table's first rows, and what its columns hold further down."""

    name: str
    rows: list[Row]
    below: list[Column]
    missing: frozenset[str]

    def header_and_start(self, has_header: bool | None) -> tuple[int | None, int]:
        """The positions of the header, if there is one, and of the first row of data."""
        if not any(column.kind == "number" for column in self.below):
            first, *later = (cells[-1] for _, cells in self.rows)
            # Among words alone, a first row is data if its label comes again.
            start = 0 if first and first in later else min(len(self.rows), JUDGED_ROWS)
        else:
            data_rows = (at for at, (_, cells) in enumerate(self.rows) if self._is_data(cells))
            start = next(data_rows, len(self.rows))
        # The header is the fullest row above the data, if it names about half of the columns.
        header = max(range(start), key=self._fullness, default=None)
        if header is not None and 2 * self._fullness(header) <= self._filled_columns() - 1:
            header = None
        if has_header is False:
            return None, start if header is None else header
        if header is None and start < len(self.rows) and (has_header or self._names_columns(start)):
            header = start
        return header, start if header is None else header + 1

    def _filled_columns(self) -> int:
        return sum(column.kind != "empty" for column in self.below)

    def _over_numbers(self, cells: list[str]) -> tuple[list[str], list[str]]:
        """A row's numbers and words, in the columns that hold numbers below."""
        pairs = zip(cells, self.below, strict=True)
        filled = [cell for cell, at in pairs if at.kind == "number" and cell not in self.missing]
        if all_plain(filled):
            return filled, []
        return [c for c in filled if is_number(c)], [c for c in filled if not is_number(c)]

    def _is_data(self, cells: list[str]) -> bool:
        if len(cells) != len(self.below):
            return False
        numbers, words = self._over_numbers(cells)
        return len(numbers) > len(words)

    def _fullness(self, at: int) -> float:
        """How many columns a row would name, or -1 if its length does not suit a header."""
        cells, width = self.rows[at][1], len(self.below)
        if len(cells) < width - 1 or any(cells[width:]):
            return -1
        # The first cell does not count, since a title has one and a header of row names may not.
        counted = cells[1:] if len(cells) >= width > 1 else cells
        filled = sum(cell not in self.missing for cell in counted)
        return filled if len(cells) == width else filled - 0.25

    def _names_columns(self, at: int) -> bool:
        """Whether a row of numbers is a header, of years, wavelengths or pandas' 0, 1, 2."""
        line, cells = self.rows[at]
        numbers, words = self._over_numbers(cells)
        next_rows = [row for _, row in self.rows[at + 1 : at + 6] if len(row) == len(cells)]
        later = [self._over_numbers(row)[0] for row in next_rows]
        first = self.below[0]
        if not cells[0] and first.distinct and (first.whole or first.kind == "text"):
            return True
        axis = bool(later) and _is_axis(numbers) and not any(map(_is_axis, later))
        # 0, 1, 2 is a likely row in a narrow table of integers.
        likely_data = numbers[:1] == ["0"] and len(numbers) < 5 and all(c.whole for c in self.below)
        if axis and (words or not likely_data):
            return True
        if axis or words or _are_codes(numbers, later):
            raise DataError(
                f"{self.name}, line {line:,}: this may be a header or a row of data "
                f'({listing(words or numbers, 3)}). Set "header: true" or "header: false" under '
                '"input".'
            )
        return False


def _are_codes(cells: list[str], later: list[list[str]]) -> bool:
    """Whether cells are distinct integers, such as hours, over rows that look otherwise."""
    if len(set(cells)) < max(len(cells), 3) or not all(map(str.isdigit, cells)) or not later:
        return False
    counting = cells == [str(position + 1) for position in range(len(cells))]
    return (counting and len(cells) > 3) or not any(map(all_whole, later))


def _is_axis(cells: list[str]) -> bool:
    """Whether cells rise or fall as an axis does: years, positions, even steps or a long run."""
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    steps = [after - before for before, after in pairwise(values)]
    if not steps or not (min(steps) > 0 or max(steps) < 0):
        return False
    years = all(cell.isdigit() and 1800 <= int(cell) <= 2100 for cell in cells)
    counting = cells == [str(position) for position in range(len(cells))]
    even = len(values) >= 5 and max(steps) - min(steps) < 1e-6 * abs(steps[0])
    return years or counting or even or len(values) >= 12
