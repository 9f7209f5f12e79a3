"""Cuts a text file into spans of bytes that can be parsed side by side."""

import re
from pathlib import Path

from dimpipe.io.csv.lines import LONGEST_LINE, long_line
from dimpipe.storage.ranges import read_range
from dimpipe.units import GB

Span = tuple[int, int | None]
"""A start and a stop, which is None at the end of the table."""

# A resumed run parses no more than this again, for each thread.
_LONGEST_SPAN = 1 * GB
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")


def spans(size: int, start: int, stop: int, piece: int, slots: int, rounds: int) -> list[Span]:
    """Spans from `start` to `stop` of a file, in about so many `rounds` of `slots` tasks.

    The inner edges depend only on the file's `size`, so that leaving out totals changes one span.
    """
    count = min(size // piece, slots * max(rounds, -(-size // (slots * _LONGEST_SPAN))))
    count -= count % slots if count > slots else 0
    edges = (size * number // count for number in range(1, count))
    inner = [edge for edge in edges if start + piece // 2 < edge < stop - piece // 2]
    return list(zip([start, *inner], [*inner, None], strict=True))


def row_start(path: Path, offset: int, separator: str, reach: int) -> int:
    """Where a row starts soon after `offset`, judged from the `reach` bytes around a line's end.

    The spans on both sides find the same place. If it lies inside quotes after all, the first of
    them ends with a quote open, and they are joined.
    """
    text, passed = read_range(path, offset, offset + reach), 0
    while not (first := _LINE_END.search(text)):
        reached = offset + passed + len(text)
        if not (more := read_range(path, reached, reached + reach)):
            return reached
        if (passed := passed + len(text) - 1) > LONGEST_LINE:
            raise long_line(path)
        text = text[-1:] + more
    if passed:  # other offsets may lie in so long a line, and none may find an earlier place
        return offset + passed + first.end()
    quoted, done = _starts_quoted(text, separator), 0
    for end in _LINE_END.finditer(text):
        quoted ^= text.count(b'"', done, done := end.end()) % 2
        if not quoted:
            return offset + done
    return offset + first.end()


def _starts_quoted(text: bytes, separator: str) -> int:
    """1 if the text starts inside quotes, by the first that can only open or only close a cell."""
    if b'"' not in text:
        return 0
    edge = re.escape(separator.encode()) + rb"\r\n"
    clue = re.search(rb'([%s])"(?=[^%s"])|[^%s"]"(?=[%s])' % ((edge,) * 4), text)
    return (text.count(b'"', 0, clue.end()) + bool(clue[1])) % 2 if clue else 0
