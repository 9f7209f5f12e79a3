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
from dimpipe.storage.hashing import hash_texts
from dimpipe.storage.labels import BAND, StoredLabels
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
        letters, ends = _letters_and_ends(text)
        self.offsets.append(ends[1:] - ends[0] + self.letters.length)
        self.letters.append(np.frombuffer(letters, np.uint8)[ends[0] : ends[-1]])

    def reader(self) -> Callable[[int, int], Array]:
        """Reads some of the texts as `str`."""
        return partial(_read_texts, self.letters.finish(), self.offsets.finish())

    def labels(self) -> StoredLabels:
        """The texts as a lazy vector, which can be hashed without making a `str` of each."""
        hashes = partial(_read_hashes, self.letters.finish(), self.offsets.finish())
        return StoredLabels(self.reader(), len(self), hashes=StoredLabels(hashes, len(self)))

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
    return _split(*_buffers(letters, ends, start, stop))


def _read_hashes(letters: Stored, ends: Stored, start: int, stop: int) -> Array:
    return hash_texts(*_buffers(letters, ends, start, stop))


def _split(letters: Any, ends: Array) -> Array:
    """The spans of a buffer as `str`."""
    raw, offsets = np.frombuffer(letters, np.uint8)[ends[0] : ends[-1]], ends - ends[0]
    if len(raw) and raw.min():  # then NUL can part them, and one call splits them all
        texts = np.insert(raw, offsets[1:-1], 0).tobytes().decode().split("\0")
    else:
        texts = [raw[first:last].tobytes().decode() for first, last in pairwise(offsets.tolist())]
    return np.fromiter(texts, object, len(texts))


def _letters_and_ends(text: Any) -> tuple[Any, Array]:
    _, offsets, letters = text.buffers()
    ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return letters or b"", ends


def python_texts(text: Any) -> Array:
    """A column from `plain_text`, as an array of `str`."""
    return _split(*_letters_and_ends(text))


def hash_column(text: Any) -> Array:
    """The hashes of a column from `plain_text`."""
    return hash_texts(*_letters_and_ends(text))


def plain_text(column: Any, *, trim: bool = True) -> Any:
    """A column as text, with "" for nulls."""
    text = unchunked(column).cast(pa.large_string())
    return pc.coalesce(pc.utf8_trim_whitespace(text) if trim else text, EMPTY)
