"""A column of text that grows a piece at a time: UTF-8 bytes and their offsets, as in Arrow."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.io.tables.arrow import from_texts, unchunked
from dimpipe.storage.labels import BAND
from dimpipe.storage.scratch import Room, Spool
from dimpipe.storage.stored import Stored

EMPTY = from_texts([""])[0]


class TextSpool:
    def __init__(self, room: Room, *, trim: bool = True) -> None:
        self.letters, self.offsets, self.trim = Spool(room, np.uint8), Spool(room, np.int64), trim
        self.offsets.append(np.zeros(1))

    def __len__(self) -> int:
        return self.offsets.length - 1

    def append(self, column: Any) -> None:
        if not len(text := plain_text(column, trim=self.trim)):
            return
        _, offsets, letters = text.buffers()
        ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
        self.offsets.append(ends[1:] - ends[0] + self.letters.length)
        self.letters.append(np.frombuffer(letters or b"", np.uint8)[ends[0] : ends[-1]])

    def reader(self) -> Callable[[int, int], Array]:
        """Reads some of the texts as `str`."""
        return partial(_read_texts, self.letters.finish(), self.offsets.finish())

    def bands(self) -> Iterator[Any]:
        """The texts as Arrow arrays."""
        letters, ends = self.letters.finish(), self.offsets.finish()
        for start in range(0, len(self), BAND):
            text, offsets = _buffers(letters, ends, start, min(start + BAND, len(self)))
            buffers = map(pa.py_buffer, (offsets, text))
            yield pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)


def _buffers(letters: Stored, ends: Stored, start: int, stop: int) -> tuple[bytes, Array]:
    offsets = ends.span(start, stop + 1)
    return letters.span(int(offsets[0]), int(offsets[-1])).tobytes(), offsets - offsets[0]


def _read_texts(letters: Stored, ends: Stored, start: int, stop: int) -> Array:
    text, offsets = _buffers(letters, ends, start, stop)
    spans = pairwise(offsets.tolist())
    return np.fromiter((text[first:last].decode() for first, last in spans), object, stop - start)


def plain_text(column: Any, *, trim: bool = True) -> Any:
    """A column as text, with "" for nulls."""
    text = unchunked(column).cast(pa.large_string())
    return pc.coalesce(pc.utf8_trim_whitespace(text) if trim else text, EMPTY)
