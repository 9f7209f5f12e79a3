"""Gathers a table's ids, target and groups from Arrow columns, a piece at a time."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.numerics.arrays import Array
from dimpipe.readers.selection import whole_if_possible
from dimpipe.store.labels import as_text, labels_from
from dimpipe.store.spool import Room, Spool
from dimpipe.store.stored import Stored


class Ids:
    """Kept as text, in scratch if they are many. They are integers if that loses nothing."""

    def __init__(self, room: Room) -> None:
        self.text, self.ends, self.whole = Spool(room, np.uint8), Spool(room, np.int64), True
        self.ends.append(np.zeros(1))

    def append(self, column: Any) -> None:
        text = _text(column)
        if not len(text):
            return
        try:
            self.whole = self.whole and text.cast(pa.int64()).cast(text.type).equals(text)
        except pa.ArrowInvalid:
            self.whole = False
        _, offsets, letters = text.buffers()
        ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
        self.ends.append(ends[1:] - ends[0] + self.text.length)
        self.text.append(np.frombuffer(letters or b"", np.uint8)[ends[0] : ends[-1]])

    def finish(self) -> Any:
        read = partial(_read_ids, self.text.finish(), self.ends.finish(), self.whole)
        return labels_from(read, self.ends.length - 1)


def _read_ids(letters: Stored, ends: Stored, whole: bool, start: int, stop: int) -> Array:
    offsets = ends.span(start, stop + 1)
    buffers = (offsets - offsets[0], letters.span(int(offsets[0]), int(offsets[-1])))
    text = pa.LargeStringArray.from_buffers(stop - start, *map(pa.py_buffer, buffers))
    return (text.cast(pa.int64()) if whole else text).to_numpy(zero_copy_only=False)


class Values:
    """A target or groups: numbers, with NaN for none; or text, with "" for none."""

    def __init__(self, missing: Collection[str], codes: Collection[float], decimal: str) -> None:
        self.missing, self.codes, self.decimal = (
            pa.array(list(missing), pa.string()),
            codes,
            decimal,
        )
        self.parts: list[Array] = []
        self.shared: dict[str, str] = {}

    def append(self, column: Any) -> None:
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = _text(column)
            column = pc.if_else(pc.is_in(column, self.missing), None, column)
            for kind in (pa.int64(), pa.float64()):
                with suppress(pa.ArrowInvalid):
                    column = pc.replace_substring(column, self.decimal, ".").cast(kind)
                    break
            else:
                coded = column.fill_null("").dictionary_encode()
                self.parts.append(self._sharing(coded.dictionary.to_pylist())[coded.indices])
                return
        values = column.to_numpy(zero_copy_only=False)
        coded = np.isin(values, list(self.codes))
        self.parts.append(np.where(coded, np.nan, values) if coded.any() else values.copy())

    def _sharing(self, texts: list[str]) -> Array:
        return np.array([self.shared.setdefault(text, text) for text in texts], object)

    def finish(self) -> Array:
        parts, self.parts = self.parts, []
        values = np.empty(sum(map(len, parts)), np.result_type(*{part.dtype for part in parts}))
        stop = len(values)
        while parts:  # each part is freed as it is placed
            part = parts.pop()
            values[stop - len(part) : stop] = as_text(part) if self.shared else part
            stop -= len(part)
        return whole_if_possible(values)


def collectors(
    labels: Collection[str],
    room: Room,
    missing: Collection[str],
    codes: Collection[float],
    decimal: str = ".",
) -> dict[str, Ids | Values]:
    return {one: Ids(room) if one == "ids" else Values(missing, codes, decimal) for one in labels}


def _text(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return pc.utf8_trim_whitespace(column.cast(pa.large_string())).fill_null("")
