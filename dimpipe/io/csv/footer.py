"""Finds where a table ends before its file does: at an end marker, notes or a second table."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dimpipe.errors import DataError
from dimpipe.io.csv.cells import MISSING, is_number
from dimpipe.io.csv.lines import Extent, can_seek, pieces
from dimpipe.io.csv.separators import Row
from dimpipe.io.request import Request
from dimpipe.units import MB, counted

MOST_NOTES = 20
"""More lines than this, of one cell each, are not taken for notes or a title."""
_TAIL_BYTES = 2**16


def table_end(rows: Sequence[Row], names: Sequence[str], *, last: bool) -> int | None:
    """The position of the first of `rows` that is below the table. They may be the file's `last`.

    Notes count only if nothing but a new table follows, since data goes on under a section's title.
    """
    lines = [line for line, _ in rows]
    for at in range(1, len(rows) if len(names) > 1 else 0):
        # A blank line sets nothing apart if there is one above every row.
        step = lines[at - 1] - lines[at - 2] if at > 1 else 1
        apart = lines[at] - lines[at - 1] > step
        if not (apart or len(rows[at][1]) == 1):
            continue
        following = [cells for _, cells in rows[at : at + MOST_NOTES + 1]]
        notes = next((n for n, cells in enumerate(following) if not _is_note(cells)), None)
        if notes is None and last and len(following) <= MOST_NOTES:
            return at
        if notes is not None and apart and _starts_table(following[notes:], names, notes > 0):
            return at
    return None


def _is_note(cells: list[str]) -> bool:
    """Whether a row is one cell of words, and so no row of data with another separator."""
    filled = list(filter(None, cells))
    parts = re.split(r"[\t,;| ]+", filled[0]) if len(filled) == 1 else []
    return 2 * sum(map(is_number, parts)) < len(parts) + (len(parts) == 2)


def _starts_table(rows: list[list[str]], names: Sequence[str], titled: bool) -> bool:
    """Whether the first row names the numbers in the next. The table's own header only goes on."""
    if len(rows) < 2 or any(map(is_number, rows[0])) or (rows[0] == names and not titled):
        return False
    above = [name for name, cell in zip(rows[0], rows[1], strict=False) if is_number(cell)]
    return len(above) > (not titled) and len(set(above).difference(MISSING)) == len(above)


def stated_extent(path: Path, name: str, request: Request) -> Extent:
    """The lines that `skip_rows` and `skip_footer` leave. A plan stops short of a long file's."""
    rows, footer = request.options.skip_rows or 0, request.options.skip_footer
    extent = Extent(rows) if isinstance(rows, int) else Extent(skipped=frozenset(rows))
    if not footer or request.skips(path.stat().st_size // request.files):
        return extent
    encoding, size = request.options.encoding, path.stat().st_size
    reach = _TAIL_BYTES if can_seek(path, encoding) else size
    while True:
        start = max(size - reach, 0)
        last = deque(filled_line_ends(path, encoding, start), footer + 1)
        if len(last) > footer:
            return replace(extent, stop=last[0])
        if not start:
            raise DataError(f'{name} has only {counted(len(last), "line")}. Lower "skip_footer".')
        reach *= 4


def filled_line_ends(path: Path, encoding: str, start: int) -> Iterator[int]:
    """From byte `start`, the end of each line that `skip_footer` counts: those not blank."""
    for piece in pieces(path, MB, encoding, start=start):
        for line in piece.text.splitlines(keepends=True):
            start += len(line)
            if line.strip(b"\t ,;|\r\n"):
                yield start
