"""Reads byte ranges of a file. At a URL, neighbours share a request and requests overlap."""

import asyncio
import errno
import io
import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np
from fsspec.asyn import get_loop, sync

from dimpipe.storage.paths import AnyPath, is_remote, with_retries
from dimpipe.units import MB

Span = tuple[int, int]
"""The start and the stop of some bytes."""

REQUEST_BYTES = 1 * MB
"""Fetching this much takes about as long as waiting for a request to be answered."""
WINDOW_BYTES = 8 * MB
"""The most that is fetched before a reader asks for it."""

# Libraries read headers and indexes in tiny pieces, at each opening. Those come from cached blocks.
_BLOCK_BYTES, _CACHED_BLOCKS = 2**18, 64
_MOST_UNITS_AHEAD = 16
# Among many requests at once, one more costs about as much as fetching this and dropping it.
_SKIPPED_BYTES = 2**16
# A member's local header ends with the lengths of its name and of its extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


def read_range(path: AnyPath, start: int, stop: int) -> bytes:
    """These bytes of a local or remote file, or as many of them as it has."""
    if is_remote(path):
        stop = min(stop, path.stat().st_size)
        return _fetch(path, [(start, stop)])[0] if start < stop else b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(max(stop - start, 0))


def seek_member(file: IO[bytes], header_offset: int) -> int:
    """Move to the contents of the zip archive's member whose header lies there, and say where."""
    file.seek(header_offset)
    return file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)


def coalesced(spans: Sequence[Span], spare: int = REQUEST_BYTES) -> list[Span]:
    """The fewest spans that cover these, wasting at most as much as is wanted, and `spare`."""
    starts, stops = np.array(sorted(spans), np.int64).T
    stops = np.maximum.accumulate(stops)
    gaps = np.maximum(starts[1:] - stops[:-1], 0)
    allowed = stops[-1] - starts[0] - gaps.sum() + spare
    narrowest = np.argsort(gaps, kind="stable")
    breaks = np.sort(narrowest[np.cumsum(gaps[narrowest]) > allowed])
    firsts, lasts = starts[np.r_[0, breaks + 1]], stops[np.r_[breaks, -1]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _fetch(path: AnyPath, spans: list[Span]) -> list[bytes]:
    """A request for each span, all at once."""
    url, store = str(path), path.fs
    ask = store._cat_file if store.async_impl else partial(asyncio.to_thread, store.cat_file)

    async def together() -> list[bytes]:
        return await asyncio.gather(
            *(with_retries(url, ask, path.path, start=start, end=stop) for start, stop in spans)
        )

    try:
        parts = sync(get_loop(), together)
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "it has gone. Restore it", url) from None
    if any(len(part) != stop - start for part, (start, stop) in zip(parts, spans, strict=True)):
        advice = "it changed while it was being read. Run again once nothing is writing to it"
        raise OSError(errno.EIO, advice, url)
    return parts


@lru_cache(_CACHED_BLOCKS)
def _block(path: AnyPath, version: Any, start: int) -> bytes:
    return read_range(path, start, start + _BLOCK_BYTES)


def forget_blocks() -> None:
    """For when an input is opened anew: not every store shows that a file has changed."""
    _block.cache_clear()


class RangeFile(io.BufferedIOBase):
    """A file at a URL, open for reading. It is quickest if it is told what will be read."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self.name, self.size = path, str(path), path.stat().st_size
        self._position = self._run_start = 0
        self._starts: list[int] = []
        self._held: list[bytes] = []
        self._window = 0, b""
        self._plan: list[list[Span]] | None = None
        self.expect(list)

    def preload(self, spans: Sequence[Span], spare: int = REQUEST_BYTES) -> None:
        """Fetch these spans now, in place of any earlier ones."""
        if self._starts == [0] and len(self._held[0]) == self.size:
            return
        self._starts, self._held = [], []
        inside = [(start, min(stop, self.size)) for start, stop in spans if 0 <= start < self.size]
        if inside := [(start, stop) for start, stop in inside if start < stop]:
            merged = coalesced(inside, spare)
            self._starts, self._held = [start for start, _ in merged], _fetch(self.path, merged)

    def preloading(self, starts: list[int], length: int) -> Iterator[int]:
        """Yields the starts of evenly spaced runs of bytes, each once it has been fetched."""
        stride = max((starts[-1] - starts[0]) // max(len(starts) - 1, 1), 1)
        count = max(WINDOW_BYTES // stride, _MOST_UNITS_AHEAD)
        for first in range(0, len(starts), count):
            batch = starts[first : first + count]
            spare = min(len(batch) * _SKIPPED_BYTES, WINDOW_BYTES)
            self.preload([(start, start + length) for start in batch], spare)
            yield from batch

    def expect(self, units: Callable[[], list[list[Span]]]) -> None:
        """Say which sets of spans may be read next, in order. More are fetched as more are used."""
        self._units, self._plan, self._ahead = units, None, 1

    def _preload_expected(self) -> bool:
        """Fetch the unit at this position and some after it, unless it is too long to hold."""
        if self._plan is None:
            self._plan = self._units()
        units, position = self._plan, self._position
        holding = (at for at, unit in enumerate(units) if any(a <= position < b for a, b in unit))
        first, spans, size = next(holding, len(units)), [], 0
        for unit in units[first : first + self._ahead]:
            size += sum(stop - start for start, stop in unit)
            if size > WINDOW_BYTES:
                break
            spans += unit
        if spans:
            self._ahead = min(4 * self._ahead, _MOST_UNITS_AHEAD)
            self.preload(spans)
        return bool(spans)

    def _buffered(self) -> memoryview:
        """The bytes from this position on that have been fetched already."""
        at = bisect_right(self._starts, self._position) - 1
        preloaded = (self._starts[at], self._held[at]) if at >= 0 else self._window
        for start, held in (preloaded, self._window):
            if start <= self._position < start + len(held):
                return memoryview(held)[self._position - start :]
        return memoryview(b"")

    def _next_bytes(self, wanted: int) -> memoryview:
        if self._buffered() or (self.size > _BLOCK_BYTES and self._preload_expected()):
            return self._buffered()[:wanted]
        # The longer a reader has gone on in order, the further it is likely to go.
        position = self._position
        length = max(wanted, min(position - self._run_start, WINDOW_BYTES))
        if length > _BLOCK_BYTES:
            self._window = position, read_range(self.path, position, position + length)
        else:
            start = position - position % _BLOCK_BYTES
            self._window = start, _block(self.path, self.path.stat(), start)
        return self._buffered()[:wanted]

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self._position + size, self.size)
        parts = []
        while self._position < stop:
            parts.append(self._next_bytes(stop - self._position))
            self._position += len(parts[-1])
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        out, filled = memoryview(buffer).cast("B"), 0
        while filled < len(out) and self._position < self.size:
            part = self._next_bytes(len(out) - filled)
            out[filled : filled + len(part)] = part
            filled, self._position = filled + len(part), self._position + len(part)
        return filled

    def read1(self, size: int = -1) -> bytes:
        return self.read(_BLOCK_BYTES if size < 0 else size)

    def peek(self, size: int = 0) -> bytes:
        ended = self._position >= self.size
        return b"" if ended else bytes(self._next_bytes(max(size, io.DEFAULT_BUFFER_SIZE)))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        if position != self._position:
            self._position = self._run_start = position
        return position

    def close(self) -> None:
        self._starts, self._held, self._window = [], [], (0, b"")
        self.expect(list)  # a reader's plan refers back to this file
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
