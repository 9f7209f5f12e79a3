"""Works out from its first lines how a text table is written, and where its header is."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from dimpipe.errors import DataError
from dimpipe.io.csv.cells import MISSING, all_plain, column_of, decimal_mark, is_number, with_name
from dimpipe.io.csv.footer import table_end
from dimpipe.io.csv.header import FirstRows
from dimpipe.io.csv.lines import Extent, pieces, wrong_encoding
from dimpipe.io.csv.separators import (
    JUDGED_ROWS,
    SEPARATORS,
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
_GLANCE_LINES, _GLANCE_BYTES_PER_COLUMN = 12, 200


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
    """They lack the file's name, since files that are alike share them."""
    extent: Extent
    heading: tuple[str, ...]
    """The lines from the header down to the data, if there is a header."""
    sampled: int
    """The byte up to which the file was read to judge all this."""


def sniff(path: Path, name: str, options: Input, extent: Extent, earlier: list[Dialect]) -> Dialect:
    """The dialect of a file. That of an input's first file is kept in `earlier`.

    A later file is judged from only a few lines, if those agree with the first file.
    """
    if not earlier:
        earlier.append(_judged(path, name, options, extent))
        return earlier[0]
    with suppress(DataError, csv.Error):
        if alike := _like_first(path, name, options, extent, earlier[0]):
            return alike
    return _judged(path, name, options, extent)


def _like_first(
    path: Path, name: str, options: Input, extent: Extent, first: Dialect
) -> Dialect | None:
    """The first file's dialect, if this one has the same header, and like cells below it."""
    top = first.lines_above - extent.above
    if extent.skipped != first.extent.skipped or (top and not first.heading):
        return None
    sizes, step = [(top + _GLANCE_LINES, 0)], _GLANCE_BYTES_PER_COLUMN * len(first.columns)
    lines, end = _sample(path, name, options.encoding, extent, sizes, min(step, _READ_BYTES))
    rows = [cells for _, cells in rows_of(lines[top:], first.separator, 0)]
    same_header = tuple(lines[top - len(first.heading) : top]) == first.heading
    if not (same_header and set(map(len, rows)) == {len(first.columns)}):
        return None
    numbers: list[str] = []
    for column, cells in zip(first.columns, zip(*rows, strict=True), strict=True):
        if column.kind == "number" and not column.whole:
            numbers += cells
            continue
        own = with_name(column_of(cells, first.missing), column.name, cells, first.missing)
        if (own.kind, own.limits) != (column.kind, column.limits):
            return None
        numbers += cells if column.kind == "number" else ()
    # Integers alone do not show the decimal mark, but beside commas it is a point.
    joined = "".join(numbers)
    marks = {mark for mark in ".," if mark in joined} or {"." * (first.separator == ",")}
    plain = numbers
    if "," in marks or not first.missing.isdisjoint(numbers):
        plain = [cell.replace(",", ".") for cell in numbers if cell not in first.missing]
    if marks != {first.decimal} or not all_plain(plain):
        return None
    bytes_above = end - len("".join(lines[top:]).encode())
    return replace(first, bytes_above=bytes_above, extent=extent, sampled=end)


def _judged(path: Path, name: str, options: Input, extent: Extent) -> Dialect:
    """The dialect that a sample of the first lines shows."""
    lines, sample_end = _sample(path, name, options.encoding, extent, _ENOUGH)
    missing = frozenset((*MISSING, *options.missing_values))
    # numpy.savetxt writes its header as a comment.
    texts = [re.sub("^#+ ", "", line) if line.startswith("#") else line for line in lines]
    texts = ["" if at in extent.skipped else one for at, one in enumerate(texts, extent.above + 1)]
    separator = SEPARATORS.get(options.separator or "") or find_separator(texts)
    try:
        rows = list(rows_of(texts, separator, extent.above))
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
    first_rows = FirstRows(name, rows, below, missing)
    header, start = first_rows.header_and_start(options.header)
    names = _names(None if header is None else rows[header][1], below, full)
    end = table_end(rows[start:], names, last=True)
    data = [(line, cells) for line, cells in rows[start:][:end] if len(cells) == width]
    if not data or len(data) != len(full) - 1:  # the guess was wrong
        by_column = list(zip(*(cells for _, cells in data), strict=True)) or [()] * width
        below = [column_of(cells, missing) for cells in by_column]
    columns = [with_name(*parts, missing) for parts in zip(below, names, by_column, strict=True)]

    numeric = [at for at, column in enumerate(columns) if column.kind == "number"]
    numbers = ((line, cells[at]) for line, cells in data for at in numeric if cells[at])
    plain = separator == "," and not any("," in "".join(cells) for _, cells in data)
    decimal = options.decimal or ("." if plain else decimal_mark(name, separator, numbers))
    above = max([rows[start - 1][0] if start else extent.above, *extent.skipped])
    if data and data[0][0] < above:
        raise DataError(
            f'{name}: "skip_rows" lists line {above:,}, but the data starts at line '
            f'{data[0][0]:,}. List only lines above the data; "skip_footer" counts those below it.'
        )
    bytes_above = sample_end - len("".join(lines[above - extent.above :]).encode())
    notices = []
    titles = start if header is None else header
    if titles:
        notices.append(f"{counted(titles, 'line')} above the table skipped.")
    if header is None and options.header is None:
        notices.append("no header was found, so columns are named 0, 1 and so on.")
    elif header is not None and options.header is None and _are_numbers(names):
        line = rows[header][0]
        notices.append(f'line {line:,} is taken as the header; "header: false" undoes it.')
    if header is not None and start > header + 1:
        notices.append(f"line {rows[start - 1][0]:,} is left out as a row of units.")
    top = rows[header - 1][0] if header else extent.above
    heading = () if header is None else tuple(lines[top - extent.above : above - extent.above])
    found = separator, decimal, columns, missing, above, bytes_above
    return Dialect(*found, tuple(notices), extent, heading, sample_end)


def _are_numbers(names: list[str]) -> bool:
    """Whether half of the first few names are numbers, leaving aside that of any row names."""
    first = names[1:10] or names
    return 2 * sum(map(is_number, first)) >= len(first)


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


def _sample(
    path: Path, name: str, encoding: str, extent: Extent, sizes: Sizes, step: int = _READ_BYTES
) -> tuple[list[str], int]:
    """The first lines after those to skip, and the bytes up to their end."""
    found = pieces(path, step, encoding, stop=extent.stop)
    every = (line for piece in found for line in piece.text.splitlines(keepends=True))
    skipped = sum(map(len, islice(every, extent.above)))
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
        place = f"{name}, line {extent.above + len(up_to_fault.splitlines()):,}"
        raise wrong_encoding(place, encoding)
    return io.StringIO(text, newline="").readlines(), skipped + size
