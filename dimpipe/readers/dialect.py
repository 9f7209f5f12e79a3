"""Works out from its first lines how a text table is written."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from dimpipe.errors import DataError, listing
from dimpipe.readers.cells import MISSING, NUMBER, all_whole, column_of, decimal_mark, is_number
from dimpipe.readers.lines import pieces, wrong_encoding
from dimpipe.readers.options import Input
from dimpipe.readers.request import no_rows
from dimpipe.readers.table import Column
from dimpipe.units import MB, counted

_SEPARATORS = {"tab": "\t", ";": ";", "|": "|", ",": ",", "space": " "}
_MOST_LINES, _FEWEST_LINES, _MOST_SAMPLE_BYTES = 1000, 30, 8 * MB
# Enough text to judge the columns by, and little enough for Python to go through at once.
_SAMPLE_BYTES = 200_000

Row = tuple[int, list[str]]
"""The number of its last line, and its cells."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    """A space stands for any run of spaces and tabs."""
    decimal: str
    columns: list[Column]
    missing: tuple[str, ...]
    lines_above: int
    """Before the first row of data."""
    bytes_above: int
    notices: tuple[str, ...]


def rows_of(
    lines: Iterable[bytes], separator: str, first: int, strict: bool = False
) -> Iterator[Row]:
    """Those that are not blank."""
    texts = ((single_spaced(line) if separator == " " else line).decode() for line in lines)
    reader = csv.reader(texts, delimiter=separator, strict=strict)
    for cells in reader:
        if any(cell.strip(" \t") for cell in cells):
            yield first + reader.line_num, [cell.strip() for cell in cells]


def single_spaced(line: bytes) -> bytes:
    return b" ".join(line.split())


def sniff(path: Path, name: str, options: Input) -> Dialect:
    lines, skipped_bytes = _sample(path, name, options)
    first, missing = options.skip_rows, (*MISSING, *options.missing_values)
    # numpy.savetxt writes its header as a comment.
    texts = [re.sub(rb"^#+ ", b"", line) for line in lines]
    separator = _SEPARATORS[options.separator] if options.separator else _separator(texts)
    try:
        rows = list(rows_of(texts, separator, first))
    except csv.Error as error:
        raise DataError(
            f"{name} is not a table ({error}). Check its quotes and its name."
        ) from None
    if not rows:
        raise no_rows(name)
    width = _usual_width(rows)
    full = [cells for _, cells in rows if len(cells) == width]
    below = [column_of("", cells, missing) for cells in zip(*full[1:] or full, strict=True)]
    header, start = _Top(name, rows, below, missing).header_and_start(options.header)
    names = [str(position) for position in range(width)]
    if header is not None:
        names = rows[header][1][:width]
        # R's write.table gives its row names no header.
        names = [""] * (len(names) < width and below[-1].kind != "empty") + names
        names += [""] * (width - len(names))
    elif width > 1 and below[-1].kind == "empty" and not any(cells[-1] for cells in full):
        names[-1] = ""  # a separator ends each line
    data = [row for row in rows[start:] if len(row[1]) == width]
    cells = zip(*(cells for _, cells in data), strict=True) if data else [()] * width
    columns = [column_of(*pair, missing) for pair in zip(names, cells, strict=True)]
    numeric = [at for at, column in enumerate(columns) if column.kind == "number"]
    numbers = ((line, cells[at]) for line, cells in data for at in numeric if cells[at])
    above = rows[start - 1][0] if start else first
    titles = start - (header is not None)
    notices = [f"{name}: {counted(titles, 'line')} above the table skipped."] * bool(titles)
    if header is None and options.header is None:
        notices.append(f"{name}: no header was found, so columns are named 0, 1 and so on.")
    elif options.header is None and all(map(is_number, names[1:] or names)):
        notices.append(f'{name}: line {above:,} is taken as the header; "header: false" undoes it.')
    return Dialect(
        separator,
        options.decimal or decimal_mark(name, separator, numbers),
        columns,
        missing,
        above,
        skipped_bytes + sum(map(len, lines[: above - first])),
        tuple(notices),
    )


def _sample(path: Path, name: str, options: Input) -> tuple[list[bytes], int]:
    """The first lines after those to skip, and the bytes before them."""
    every = (
        line
        for piece in pieces(path, MB, options.encoding)
        for line in bytes(piece.text).splitlines(keepends=True)
    )
    skipped, size, quoted = sum(map(len, islice(every, options.skip_rows))), 0, False
    lines: list[bytes] = []
    for line in every:
        if not lines and line.startswith(codecs.BOM_UTF8):
            line, skipped = line.removeprefix(codecs.BOM_UTF8), skipped + len(codecs.BOM_UTF8)
        lines.append(line)
        size, quoted = size + len(line), quoted != line.count(b'"') % 2
        try:
            if "\0" in line.decode():
                raise UnicodeError
        except UnicodeError:
            place = f"{name}, line {options.skip_rows + len(lines):,}"
            raise wrong_encoding(place, options.encoding) from None
        enough = len(lines) >= (_FEWEST_LINES if size > _SAMPLE_BYTES else _MOST_LINES)
        if (enough and not quoted) or len(lines) > 2 * _MOST_LINES or size > _MOST_SAMPLE_BYTES:
            break
    return lines, skipped


def _separator(lines: Sequence[bytes]) -> str:
    """The one that sets most numbers apart in rows of equal length."""

    def score(separator: str) -> tuple[bool, int, int]:
        try:
            rows = list(rows_of(lines, separator, 0))[-_FEWEST_LINES:]
        except csv.Error:
            return False, -1, 0
        width = _usual_width(rows)
        even = [cells for _, cells in rows if len(cells) == width]
        # Of a long row, a share stands for the whole.
        step = width // 100 + 1
        numbers = step * sum(bool(NUMBER.fullmatch(cell)) for row in even for cell in row[::step])
        return width > 1 and 2 * len(even) > len(rows), numbers, len(even)

    scores = {separator: score(separator) for separator in _SEPARATORS.values()}
    plain = [separator for separator in scores if separator != " " and scores[separator][0]]
    if plain and not any(b"\t" in line for line in lines) and scores[" "][1] <= _FEWEST_LINES:
        del scores[" "]  # words in a cell are not columns
    best = max(scores, key=scores.__getitem__)
    return best if scores[best][0] else max(";,", key=lambda one: scores[one][1:])


def _usual_width(rows: Sequence[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


@dataclass(frozen=True)
class _Top:
    """Tells titles, the header and the first row of data apart."""

    name: str
    rows: list[Row]
    below: list[Column]
    missing: tuple[str, ...]

    def header_and_start(self, has_header: bool | None) -> tuple[int | None, int]:
        if not any(column.kind == "number" for column in self.below):
            first, *later = (cells[-1] for _, cells in self.rows)
            # Among words alone, a first row is data if its label comes again.
            start = 0 if first and first in later else min(len(self.rows), _FEWEST_LINES)
        else:
            looks = (at for at, (_, cells) in enumerate(self.rows) if self._is_data(cells))
            start = next(looks, len(self.rows))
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
        return [c for c in filled if is_number(c)], [c for c in filled if not is_number(c)]

    def _is_data(self, cells: list[str]) -> bool:
        if len(cells) != len(self.below):
            return False
        numbers, words = self._over_numbers(cells)
        return len(numbers) > len(words)

    def _fullness(self, at: int) -> float:
        cells, width = self.rows[at][1], len(self.below)
        fitting = len(cells) >= width - 1 and not any(cells[width:])
        filled = sum(cell not in self.missing for cell in cells[len(cells) >= width > 1 :])
        return filled - 0.25 * (len(cells) != width) if fitting else -1

    def _names_columns(self, at: int) -> bool:
        """Whether a row of numbers is a header, of years, wavelengths or pandas' 0, 1, 2."""
        line, cells = self.rows[at]
        numbers, words = self._over_numbers(cells)
        later = [row for _, row in self.rows[at + 1 : at + 6] if len(row) == len(cells)]
        first = self.below[0]
        if not cells[0] and first.distinct and (first.whole or first.kind == "text"):
            return True
        axis = later and _is_axis(numbers)
        axis = axis and not any(_is_axis(self._over_numbers(row)[0]) for row in later)
        # 0, 1, 2 is a likely row in a narrow table of integers.
        likely_data = numbers[:1] == ["0"] and len(numbers) < 5 and all(c.whole for c in self.below)
        if axis and (words or not likely_data):
            return True
        if axis or words or _are_codes(numbers, [self._over_numbers(row)[0] for row in later]):
            raise DataError(
                f"{self.name}, line {line:,}: this may be a header or a row of data "
                f'({listing(words or numbers, 3)}). Set "header: true" or "header: false" under '
                '"input".'
            )
        return False


def _are_codes(cells: list[str], later: list[list[str]]) -> bool:
    """Distinct integers, such as hours or samples' numbers, over rows that look otherwise."""
    if len(set(cells)) < max(len(cells), 3) or not all(map(str.isdigit, cells)) or not later:
        return False
    counting = cells == [str(position + 1) for position in range(len(cells))]
    return (counting and len(cells) > 3) or not any(map(all_whole, later))


def _is_axis(cells: list[str]) -> bool:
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
