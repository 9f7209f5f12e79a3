"""Text of any length, as UTF-8 in pieces that end where a row does."""

import io
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.engine.progress import Silent
from dimpipe.engine.session import current
from dimpipe.errors import DataError
from dimpipe.io.files import extension, open_stream
from dimpipe.io.prefetch import prefetch_map
from dimpipe.storage.paths import is_remote
from dimpipe.storage.ranges import read_range
from dimpipe.units import MB, format_size

LONGEST_LINE = 32 * MB
_PROGRESS_STEPS = 100
_REQUESTS_AT_ONCE = 4
_COUNTED_BYTES = 100_000
_BLANK_ROWS = re.compile(rb"[\r\n\t ,;|]*+")


@dataclass(frozen=True)
class Extent:
    """Which of a file's lines, counted from 1, are read."""

    above: int = 0
    """How many are passed over at the top."""
    skipped: frozenset[int] = frozenset()
    """Any others that are passed over before the data."""
    stop: int | None = None
    """The byte at which reading stops, counted in the file's text as UTF-8."""


@dataclass(frozen=True)
class Piece:
    """Whole rows of a file, as UTF-8."""

    start: int
    """The byte at which it starts."""
    text: bytes
    quotes: int
    """How many quotation marks it holds."""
    share: float
    """About what share of the file has been read by its end."""
    last: bool
    """The last piece is never short, so that it holds any footer with the rows above."""
    line: int = 0
    """In a table, the lines above it."""
    lines: int = 0
    """In a table, the line ends that it holds."""

    @property
    def stop(self) -> int:
        return self.start + len(self.text)


def can_seek(path: Path, encoding: str) -> bool:
    """Whether a byte of the text is found without reading all before it."""
    return encoding == "utf-8" and extension(path) == path.suffix.lower()


def pieces(
    path: Path,
    size: int,
    encoding: str = "utf-8",
    *,
    start: int = 0,
    stop: int | None = None,
    label: str = "",
    ahead: bool = False,
) -> Generator[Piece, None, None]:
    """Pieces of about `size` bytes, from byte `start` to byte `stop`.

    With a `label`, progress is shown. With `ahead`, several pieces are asked of a URL at once.
    """
    length, done = max(path.stat().st_size, 1), 0
    progress = current().progress if label and length > size else Silent()
    with open_stream(path) as (stream, file), progress.track(label, _PROGRESS_STEPS) as advance:
        # Arrow checks UTF-8 itself, in the cells that it keeps as text.
        read = stream.read if encoding == "utf-8" else _transcoding(stream, encoding)
        skipped = stream.seek(start) if start and can_seek(path, encoding) else 0
        read = read if stop is None else _limited(read, stop - skipped)
        if ahead and is_remote(path) and can_seek(path, encoding):
            read = _fetching(path, size, start, length if stop is None else stop)
        try:
            for text, quotes, share in _cut(path, read, size, start - skipped):
                yield Piece(start, text, quotes, share * file.tell() / length, share == 1)
                start += len(text)
                while done < _PROGRESS_STEPS * file.tell() // length:
                    done += 1
                    advance()
        except UnicodeError:
            raise wrong_encoding(str(path), encoding) from None


def _transcoding(stream: Any, encoding: str) -> Callable[[int], bytes]:
    decoded = io.TextIOWrapper(stream, encoding, newline="")
    return lambda size: decoded.read(size).encode()


def _fetching(path: Path, size: int, start: int, stop: int) -> Callable[[int], bytes]:
    def fetch(at: int) -> bytes:
        return read_range(path, at, min(at + size, stop))

    fetched = prefetch_map(fetch, range(start, stop, size), _REQUESTS_AT_ONCE)
    return lambda size: next(fetched, b"")


def _limited(read: Callable[[int], bytes], left: int) -> Callable[[int], bytes]:
    def limited(size: int) -> bytes:
        nonlocal left
        text = read(min(size, left))[:left]
        left -= len(text)
        return text

    return limited


def line_ends(text: bytes) -> Array:
    """A mask of the bytes that end a line, as `splitlines` finds them."""
    letters = np.frombuffer(text, np.uint8)
    ends = letters == ord("\n")
    if b"\r" in text:
        ends[:-1] |= (letters[:-1] == ord("\r")) > ends[1:]
        ends[-1] |= text.endswith(b"\r")
    return ends


def count_lines(text: bytes) -> int:
    """The line ends, counted in stretches that stay in the processor's cache."""
    starts, step = range(0, len(text), _COUNTED_BYTES), _COUNTED_BYTES
    count = sum(int(np.count_nonzero(line_ends(text[at : at + step]))) for at in starts)
    return count - sum(text[at - 1 : at + 1] == b"\r\n" for at in starts[1:])


def long_line(path: Path) -> DataError:
    return DataError(
        f"{path} has a line of over {format_size(LONGEST_LINE)}. If it is no text table, correct "
        "its name; otherwise save it as Parquet or NPY."
    )


def wrong_encoding(place: str, encoding: str) -> DataError:
    return DataError(
        f'{place}: this is not {encoding} text. Set "encoding" under "input": cp1252 for Western '
        'Windows, utf-16 for Excel\'s "Unicode text". If it is no text at all, correct its name.'
    )


_Cuts = Iterator[tuple[bytes, int, float]]
"""Each piece, its count of quotes, and the share of the bytes read so far that it ends."""


def _cut(path: Path, read: Callable[[int], bytes], size: int, start: int) -> _Cuts:
    held = b""
    while start > 0 and (held := read(size)):
        held, start = held[start:], start - len(held)
    given = 0
    while len(more := read(size)) >= size:
        end = _line_end(held, len(held) - 1)
        if not end and len(held) >= LONGEST_LINE:
            raise long_line(path)
        # If only blank rows follow, what is held may be the end of the table, and so must wait.
        maybe_last = len(held) < LONGEST_LINE and _BLANK_ROWS.fullmatch(more, size // 2)
        if end and not maybe_last:
            end, quotes = _outside_quotes(held, end)
            given += end
            yield held[:end], quotes, given / (given + len(held) - end + len(more))
            held = held[end:]
        held += more
    if held := held + more:
        yield held, held.count(b'"') if b'"' in held else 0, 1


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
