"""Text of any length, as UTF-8 in pieces that end where a row does."""

import io
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

from dimpipe.engine.progress import Silent
from dimpipe.engine.session import current
from dimpipe.errors import DataError
from dimpipe.io.files import open_stream
from dimpipe.units import MB, format_size

LONGEST_LINE = 32 * MB
_PROGRESS_STEPS = 100
_BLANK_ROWS = re.compile(rb"[\r\n\t ,;|]*+")


@dataclass(frozen=True)
class Extent:
    """Which of a file's lines, counted from 1, are read."""

    above: int = 0
    """How many are passed over at the top."""
    skipped: frozenset[int] = frozenset()
    """Any others that are passed over before the data."""
    last: int | None = None


@dataclass(frozen=True)
class Piece:
    """Whole rows of a file, as UTF-8."""

    number: int
    text: bytes
    quotes: int
    """How many quotation marks it holds."""
    share: float
    """About what share of the file has been read by its end."""
    last: bool
    """The last piece is never short, so that it holds any footer with the rows above."""


def pieces(
    path: Path,
    size: int,
    encoding: str = "utf-8",
    *,
    start: int = 0,
    lines: int | None = None,
    label: str = "",
) -> Generator[Piece, None, None]:
    """Pieces of about `size` bytes, from byte `start` and for so many `lines`.

    With a `label`, progress is shown.
    """
    length, done = max(path.stat().st_size, 1), 0
    progress = current().progress if label and length > size else Silent()
    with open_stream(path) as (stream, file), progress.track(label, _PROGRESS_STEPS) as advance:
        decoded = io.TextIOWrapper(stream, encoding, newline="")
        # Arrow checks UTF-8 itself, in the cells that it keeps as text.
        read = stream.read if encoding == "utf-8" else lambda size: decoded.read(size).encode()
        try:
            cuts = _cut(path, read, size, start)
            cuts = cuts if lines is None else _first_lines(cuts, lines)
            for number, (text, quotes, share) in enumerate(cuts):
                yield Piece(number, text, quotes, share * file.tell() / length, share == 1)
                while done < _PROGRESS_STEPS * file.tell() // length:
                    done += 1
                    advance()
        except UnicodeError:
            raise wrong_encoding(str(path), encoding) from None


def wrong_encoding(place: str, encoding: str) -> DataError:
    return DataError(
        f'{place}: this is not {encoding} text. Set "encoding" under "input": cp1252 for Western '
        'Windows, utf-16 for Excel\'s "Unicode text". If it is no text at all, correct its name.'
    )


_Cuts = Iterator[tuple[bytes, int, float]]
"""Each piece, its count of quotes, and the share of the bytes read so far that it ends."""


def _first_lines(cuts: _Cuts, count: int) -> _Cuts:
    for text, quotes, share in cuts:
        lines = text.splitlines(keepends=True)
        if len(lines) >= count:
            text = b"".join(lines[:count])
            yield text, text.count(b'"'), 1
            return
        count -= len(lines)
        yield text, quotes, share


def _cut(path: Path, read: Callable[[int], bytes], size: int, start: int) -> _Cuts:
    held = b""
    while start > 0 and (held := read(size)):
        held, start = held[start:], start - len(held)
    given = 0
    while len(more := read(size)) >= size:
        end = _line_end(held, len(held) - 1)
        if not end and len(held) >= LONGEST_LINE:
            raise DataError(
                f"{path} has a line of over {format_size(LONGEST_LINE)}. If it is no text "
                "table, correct its name; otherwise save it as Parquet or NPY."
            )
        # If only blank rows follow, what is held may be the end of the table, and so must wait.
        maybe_last = len(held) < LONGEST_LINE and _BLANK_ROWS.fullmatch(more, size // 2)
        if end and not maybe_last:
            end, quotes = _outside_quotes(held, end)
            given += end
            yield held[:end], quotes, given / (given + len(held) - end + len(more))
            held = held[end:]
        held += more
    if held := held + more:
        yield held, held.count(b'"'), 1


def _line_end(text: bytes, before: int) -> int:
    """The position after the last line end before `before`, or 0. A CRLF is never split."""
    end = text.rfind(b"\n", 0, before) + 1 or text.rfind(b"\r", 0, before) + 1
    return 0 if end and text[end - 1 : end + 1] == b"\r\n" else end


def _outside_quotes(text: bytes, end: int) -> tuple[int, int]:
    """The last line end with no quote open, or `end` if there is none; and the quotes before."""
    quotes = text.count(b'"', 0, end) if b'"' in text else 0
    place, before = end, quotes
    while place and before % 2:
        earlier = _line_end(text, text.rfind(b'"', 0, place))
        place, before = earlier, before - text.count(b'"', earlier, place)
    return (place, before) if place else (end, quotes)
