"""Works out from its first lines how a text table is written."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from dimpipe.errors import DataError
from dimpipe.io.csv.cells import MISSING, column_of, decimal_mark, is_number, named
from dimpipe.io.csv.header import FirstRows
from dimpipe.io.csv.lines import pieces, wrong_encoding
from dimpipe.io.csv.separators import JUDGED_ROWS, SEPARATORS, find_separator, rows_of, usual_width
from dimpipe.io.options import Input
from dimpipe.io.request import no_rows
from dimpipe.io.tables.roles import Column
from dimpipe.units import MB, counted

_MOST_LINES, _MOST_SAMPLE_BYTES = 1000, 8 * MB
# Enough text to judge the columns by, and little enough for Python to go through at once.
_SAMPLE_BYTES = 200_000
_READ_BYTES = 2**16

Sizes = list[tuple[int, int]]
"""A sample ends when it has the lines and the bytes of any of these."""
_ENOUGH = [(_MOST_LINES, 0), (JUDGED_ROWS, _SAMPLE_BYTES), (12, 2 * MB)]
_GLANCE = [(12, 0)]


@dataclass(frozen=True)
class Dialect:
    separator: str
    """A space stands for any run of spaces and tabs."""
    decimal: str
    columns: list[Column]
    missing: frozenset[str]
    lines_above: int
    """Before the first row of data."""
    bytes_above: int
    notices: tuple[str, ...]


def sniff(path: Path, name: str, options: Input, earlier: list[Dialect]) -> Dialect:
    """A glance is enough for a file that looks like the first, which is kept in `earlier`."""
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
    columns = [(column.name, column.kind, column.extent) for column in dialect.columns]
    return dialect.decimal, dialect.lines_above, columns


def _judged(path: Path, name: str, options: Input, enough: Sizes, separator: str = "") -> Dialect:
    lines, sample_end = _sample(path, name, options, enough)
    first, missing = options.skip_rows, frozenset((*MISSING, *options.missing_values))
    # numpy.savetxt writes its header as a comment.
    texts = [re.sub("^#+ ", "", line) if line.startswith("#") else line for line in lines]
    separator = separator or SEPARATORS.get(options.separator or "") or find_separator(texts)
    try:
        rows = list(rows_of(texts, separator, first))
    except csv.Error as error:
        raise DataError(
            f"{name} is not a table ({error}). Check its quotes and its name."
        ) from None
    if not rows:
        raise no_rows(name)
    width = usual_width(rows)
    full = [cells for _, cells in rows if len(cells) == width]
    cells: Sequence[Sequence[str]] = list(zip(*full[1:] or full, strict=True))
    below = [column_of(column, missing) for column in cells]
    header, start = FirstRows(name, rows, below, missing).header_and_start(options.header)
    names = [str(position) for position in range(width)]
    if header is not None:
        names = rows[header][1][:width]
        # R's write.table gives its row names no header.
        names = [""] * (len(names) < width and below[-1].kind != "empty") + names
        names += [""] * (width - len(names))
    elif width > 1 and below[-1].kind == "empty" and not any(cells[-1] for cells in full):
        names[-1] = ""  # a separator ends each line
    data = [row for row in rows[start:] if len(row[1]) == width]
    if not data or len(data) != len(full) - 1:
        cells = list(zip(*(cells for _, cells in data), strict=True)) or [()] * width
        below = [column_of(column, missing) for column in cells]
    columns = [named(*parts, missing) for parts in zip(below, names, cells, strict=True)]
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
        sample_end - len("".join(lines[above - first :]).encode()),
        tuple(notices),
    )


def _sample(path: Path, name: str, options: Input, sizes: Sizes) -> tuple[list[str], int]:
    """The first lines after those to skip, and the bytes up to their end."""
    found = pieces(path, _READ_BYTES, options.encoding)
    every = (line for piece in found for line in piece.text.splitlines(keepends=True))
    skipped, size, quoted = sum(map(len, islice(every, options.skip_rows))), 0, False
    lines: list[bytes] = []
    for line in every:
        lines.append(line)
        size, quoted = size + len(line), quoted != line.count(b'"') % 2
        enough = any(len(lines) >= count and size >= least for count, least in sizes)
        if (enough and not quoted) or len(lines) > 2 * _MOST_LINES or size > _MOST_SAMPLE_BYTES:
            break
    try:
        text = b"".join(lines).decode("utf-8-sig")
        before = text[: text.find("\0") + 1].encode()  # no table holds a NUL
    except UnicodeDecodeError as error:
        before = error.object[: error.end]
    if before:
        place = f"{name}, line {options.skip_rows + len(before.splitlines()):,}"
        raise wrong_encoding(place, options.encoding)
    return io.StringIO(text, newline="").readlines(), skipped + size
