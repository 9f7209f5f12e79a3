"""Text of any length, as UTF-8 in pieces that end where a row does."""

import io
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dimpipe.core.session import current
from dimpipe.errors import DataError
from dimpipe.readers.files import open_stream
from dimpipe.units import MB, format_size

LONGEST_LINE = 32 * MB
_PROGRESS_STEPS = 100


@dataclass(frozen=True)
class Piece:
    text: memoryview
    """Valid until the next piece."""
    quotes: int
    share: float
    """How much of the file has been read."""
    last: bool


def pieces(
    path: Path, size: int, encoding: str = "utf-8", *, start: int = 0, label: str = ""
) -> Iterator[Piece]:
    """From `start` bytes into the UTF-8. With a `label`, a long file shows its progress."""
    length, done = max(path.stat().st_size, 1), 0
    track = current().progress.track(label, _PROGRESS_STEPS) if label and length > size else None
    with open_stream(path) as (stream, file), track or nullcontext(lambda: None) as advance:
        try:
            stream = stream if encoding == "utf-8" else _Recoded(stream, encoding)
            while start and (skipped := len(stream.read(min(start, MB)))):
                start -= skipped
            # No buffer of the full size for a short file, of which there may be thousands.
            for text, quotes, last in _cut(path, stream, min(size, 8 * length)):
                yield Piece(text, quotes, file.tell() / length, last)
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


def _cut(path: Path, stream: Any, size: int) -> Iterator[tuple[memoryview, int, bool]]:
    buffer, held = bytearray(size), 0
    while True:
        while held < len(buffer) and (count := stream.readinto(memoryview(buffer)[held:])):
            held += count
        ended = held < len(buffer)
        end = held if ended else _line_end(buffer, held - 1)
        quotes = buffer.count(b'"', 0, end) if buffer.find(b'"', 0, end) >= 0 else 0
        if quotes % 2 and not ended:
            end, quotes = _outside_quotes(buffer, end, quotes)
        if end:
            yield memoryview(buffer)[:end], quotes, ended
            buffer[: held - end], held = buffer[end:held], held - end
        if ended:
            return
        if not end:
            if held >= LONGEST_LINE:
                raise DataError(
                    f"{path} has a line of over {format_size(LONGEST_LINE)}. If it is no text "
                    "table, correct its name; otherwise save it as Parquet or NPY."
                )
            buffer = buffer + bytes(len(buffer))


def _line_end(buffer: bytearray, before: int) -> int:
    """Just after the last line that ends before a place, never between a CR and its LF."""
    end = buffer.rfind(b"\n", 0, before) + 1 or buffer.rfind(b"\r", 0, before) + 1
    return 0 if end and buffer[end - 1 : end + 1] == b"\r\n" else end


def _outside_quotes(buffer: bytearray, end: int, quotes: int) -> tuple[int, int]:
    """The last line end with no quote open; or this one, if a stray quote leaves none."""
    place, before = end, quotes
    while place and before % 2:
        earlier = _line_end(buffer, buffer.rfind(b'"', 0, place))
        place, before = earlier, before - buffer.count(b'"', earlier, place)
    return (place, before) if place else (end, quotes)


class _Recoded(io.RawIOBase):
    def __init__(self, stream: Any, encoding: str) -> None:
        self.text, self.ready = io.TextIOWrapper(stream, encoding, newline=""), b""

    def readinto(self, buffer: Any) -> int:
        self.ready = self.ready or self.text.read(MB // 4).encode()
        count = min(len(buffer), len(self.ready))
        buffer[:count], self.ready = self.ready[:count], self.ready[count:]
        return count
