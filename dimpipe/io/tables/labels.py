"""Gathers a table's ids, target and groups from Arrow columns, a piece at a time."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.io.columns import whole_if_possible
from dimpipe.io.request import Request
from dimpipe.io.tables.arrow import from_numbers, from_texts, nulls, stored_numbers, unchunked
from dimpipe.storage.labels import as_text, common_type, in_bands, labels_from, with_missing
from dimpipe.storage.scratch import Spool
from dimpipe.storage.stored import Stored

_EMPTY = from_texts([""])[0]
_TRIED_FIRST = 16
_LONG_INTEGER = "^[-+]?[0-9]{16,}$"


class IdCollector:
    """Gathers ids, in scratch if they are many.

    They are kept as integers until one is not; from then on, as UTF-8 bytes and their offsets.
    """

    def __init__(self, request: Request) -> None:
        room, self.files = request.room, request.files
        self.integers: Spool | None = Spool(room, np.int64)
        self.text, self.offsets = Spool(room, np.uint8), Spool(room, np.int64)
        self.offsets.append(np.zeros(1))

    def append(self, column: Any) -> None:
        if self.integers is not None:
            if (integers := _integers(column)) is not None:
                self.integers.append(integers)
                return
            earlier, self.integers = self.integers.finish(), None
            for band in in_bands(labels_from(earlier.span, earlier.shape[0])):
                self._append_text(from_numbers(band))
        self._append_text(column)

    def _append_text(self, column: Any) -> None:
        if not len(text := _text(column)):
            return
        _, offsets, letters = text.buffers()
        ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
        self.offsets.append(ends[1:] - ends[0] + self.text.length)
        self.text.append(np.frombuffer(letters or b"", np.uint8)[ends[0] : ends[-1]])

    def finish(self) -> Any:
        if self.integers is not None:
            return labels_from(self.integers.finish().span, self.integers.length, self.files)
        read = partial(_read_ids, self.text.finish(), self.offsets.finish())
        return labels_from(read, self.offsets.length - 1, self.files)


def _integers(column: Any) -> Array | None:
    """A column as int64, or None if that would change any id, as it would "007"."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_integer(column.type) and not column.null_count:
            return stored_numbers(column.cast(pa.int64()))
        text = _text(column)
        if (integers := _cast(text, pa.int64())).cast(text.type).equals(text):
            return stored_numbers(integers)
    return None


def _cast(text: Any, kind: Any) -> Any:
    """Cast a few cells first, to fail early: Arrow builds a message for every cell that fails."""
    text[:_TRIED_FIRST].cast(kind)
    return text.cast(kind)


def _read_ids(letters: Stored, ends: Stored, start: int, stop: int) -> Array:
    offsets = ends.span(start, stop + 1)
    text = letters.span(int(offsets[0]), int(offsets[-1])).tobytes()
    spans = pairwise((offsets - offsets[0]).tolist())
    return np.fromiter((text[first:last].decode() for first, last in spans), object, stop - start)


class LabelCollector:
    """Gathers a target or groups: as numbers with NaN for none, or as text with "" for none."""

    def __init__(self, missing: Collection[str], codes: Collection[float], decimal: str) -> None:
        self.missing, self.codes, self.decimal = from_texts(missing), list(codes), decimal
        self.parts: list[Array] = []
        self.shared: dict[str, str] = {}

    def append(self, column: Any) -> None:
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = _text(column)
            nothing = pa.nulls(1, column.type)[0]
            column = pc.if_else(pc.is_in(column, self.missing), nothing, column)
            if (numbers := self._numbers(column)) is None:
                coded = pc.coalesce(column, _EMPTY).dictionary_encode()
                texts = self._interned(coded.dictionary.to_pylist())
                self.parts.append(texts[stored_numbers(coded.indices)])
                return
            column = numbers
        values = stored_numbers(column).copy()
        self.parts.append(with_missing(values, nulls(column) | np.isin(values, self.codes)))

    def _numbers(self, text: Any) -> Any:
        """The text as numbers, or None if a cell is no number or float64 would round it."""
        with suppress(pa.ArrowInvalid):
            return _cast(text, pa.int64())
        with suppress(pa.ArrowInvalid):
            numbers = _cast(pc.replace_substring(text, self.decimal, "."), pa.float64())
            if not pc.any(pc.match_substring_regex(text, _LONG_INTEGER)).as_py():
                return numbers
        return None

    def _interned(self, texts: list[str]) -> Array:
        """The texts, with one string object for all that are equal."""
        return np.array([self.shared.setdefault(text, text) for text in texts], object)

    def finish(self) -> Array:
        parts, self.parts = self.parts, []
        values = np.empty(sum(map(len, parts)), common_type(parts))
        stop = len(values)
        while parts:  # each part is freed as it is placed
            part = parts.pop()
            values[stop - len(part) : stop] = as_text(part) if values.dtype.kind == "O" else part
            stop -= len(part)
        return whole_if_possible(values)


def collectors(
    labels: Collection[str], request: Request, missing: Collection[str], decimal: str = "."
) -> dict[str, IdCollector | LabelCollector]:
    """A collector for each label. `missing` are the texts that stand for no value."""
    codes = request.options.missing_numbers
    return {
        one: LabelCollector(missing, codes, decimal)
        if one in ("target", "groups")
        else IdCollector(request)
        for one in labels
    }


def _text(column: Any) -> Any:
    """A column as trimmed text, with "" for nulls."""
    column = unchunked(column)
    return pc.coalesce(pc.utf8_trim_whitespace(column.cast(pa.large_string())), _EMPTY)
