"""Gathers a table's ids, target and groups from Arrow columns, a piece at a time."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.io.columns import whole_if_possible
from dimpipe.io.request import Request
from dimpipe.io.tables.annotations import AnnotationCollector, class_words, exact_integers
from dimpipe.io.tables.arrow import cast_early, from_numbers, from_texts, nulls, stored_numbers
from dimpipe.io.tables.roles import OBS
from dimpipe.io.tables.texts import EMPTY, TextSpool, plain_text
from dimpipe.storage.labels import (
    BAND,
    StoredLabels,
    concatenate_labels,
    in_bands,
    is_long,
    labels_from,
    mapped_labels,
    with_missing,
)
from dimpipe.storage.scratch import Room, Spool

_LONG_INTEGER = "^[-+]?[0-9]{16,}$"
_NO_WORDS = from_texts(["", "true", "false"])


class IdCollector:
    """Gathers ids, in scratch if they are many. They are kept as integers until one is not."""

    def __init__(self, request: Request) -> None:
        self.files, self.texts = request.files, TextSpool(request.room)
        self.integers: Spool | None = Spool(request.room, np.int64)

    def append(self, column: Any) -> None:
        if self.integers is not None:
            if (integers := _integers(column)) is not None:
                self.integers.append(integers)
                return
            earlier, self.integers = self.integers.finish(), None
            for band in in_bands(labels_from(earlier.span, earlier.shape[0])):
                self.texts.append(from_numbers(band))
        self.texts.append(column)

    def finish(self) -> Any:
        if self.integers is not None:
            return labels_from(self.integers.finish().span, self.integers.length, self.files)
        texts = self.texts.labels()
        return texts if len(texts) * self.files > BAND else texts[:]


def _integers(column: Any) -> Array | None:
    """A column as int64, or None if that would change any id, as it would "007"."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_integer(column.type) and not column.null_count:
            return stored_numbers(column.cast(pa.int64()))
        return stored_numbers(exact_integers(plain_text(column)))
    return None


class LabelCollector:
    """Gathers a target or groups: as numbers with NaN for none, or as text with "" for none.

    One word anywhere makes them all text, as they were written. Once the rows of all the files
    together would be long, the rest go to scratch.
    """

    def __init__(self, request: Request, missing: Collection[str], decimal: str) -> None:
        self.missing, self.decimal = from_texts(missing), decimal
        self.codes = list(request.options.missing_numbers)
        self.files, self.room = request.files, request.room
        self.undecided = {one: Spool(self.room, bool) for one in class_words(request, missing)}
        """A mask for each word that is a class only if the other labels are words."""
        self.seen: set[str] = set()
        """Those of them that occur."""
        self.has_words, self.length = False, 0
        self.parts: list[Any] = []
        """Arrays, and after them the spools of runs of one type."""
        self.shared: dict[str, str] = {}
        self.as_written: TextSpool | None = TextSpool(self._next_room(), trim=False)
        """The cells that were taken for numbers, until one is none: "007" must not stay 7."""

    def append(self, column: Any) -> None:
        self.length += len(column)
        spills = is_long(self.length * self.files)
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = plain_text(column)
            for word, marks in self.undecided.items():
                found = stored_numbers(pc.equal(column, from_texts([word])[0]).cast(pa.uint8()))
                marks.append(found)
                self.seen |= {word} if found.any() else set()
            nothing = pa.nulls(1, column.type)[0]
            column = pc.if_else(pc.is_in(column, self.missing), nothing, column)
            if self.as_written is None or (numbers := self._numbers(column)) is None:
                self._numbers_to_text(spills)
                self._append_text(pc.coalesce(column, EMPTY), spills)
                return
            self.as_written.append(column)
            column = numbers
        values = stored_numbers(column).copy()
        values = with_missing(values, nulls(column) | np.isin(values, self.codes))
        if not spills:
            self.parts.append(values)
        elif values.dtype.kind == "O":
            self._append_text(from_texts(values.tolist()), spills)
        else:
            last = self.parts[-1] if self.parts else None
            if not (isinstance(last, Spool) and last.dtype == values.dtype):
                self.parts.append(Spool(self._next_room(), values.dtype))
            self.parts[-1].append(values)

    def _numbers_to_text(self, spills: bool) -> None:
        if self.as_written is not None:
            earlier, self.as_written, self.parts = self.as_written, None, []
            for band in earlier.bands():
                self._append_text(band, spills)

    def _append_text(self, text: Any, spills: bool) -> None:
        if not self.has_words:
            others = pc.invert(pc.is_in(pc.utf8_lower(text), _NO_WORDS))
            self.has_words = bool(pc.any(others).as_py())
        if not spills:
            coded = text.dictionary_encode()
            texts = self._interned(coded.dictionary.to_pylist())
            self.parts.append(texts[stored_numbers(coded.indices)])
            return
        if not (self.parts and isinstance(self.parts[-1], TextSpool)):
            self.parts.append(TextSpool(self._next_room(), trim=False))
        self.parts[-1].append(text)

    def _next_room(self) -> Room:
        """Each spool gets half the memory of the one before."""
        self.room = replace(self.room, memory=self.room.memory // 2)
        return self.room

    def _numbers(self, text: Any) -> Any:
        """The text as numbers, or None if a cell is no number or float64 would round it."""
        with suppress(pa.ArrowInvalid):
            return cast_early(text, pa.int64())
        with suppress(pa.ArrowInvalid):
            pointed = text if self.decimal == "." else pc.replace_substring(text, self.decimal, ".")
            numbers = cast_early(pointed, pa.float64())
            if not pc.any(pc.match_substring_regex(text, _LONG_INTEGER)).as_py():
                return numbers
        return None

    def _interned(self, texts: list[str]) -> Array:
        """The texts, with one string object for all that are equal."""
        return np.array([self.shared.setdefault(text, text) for text in texts], object)

    def finish(self) -> Any:
        values = concatenate_labels([_finished(part) for part in self.parts])
        self.parts, self.as_written = [], None
        for word in sorted(self.seen) if self.has_words else ():
            marks = labels_from(self.undecided[word].finish().span, self.length)
            marks = marks if isinstance(values, StoredLabels) else marks[:]
            values = mapped_labels(partial(_with_word, word), values, marks)
        return values if isinstance(values, StoredLabels) else whole_if_possible(values)


def _finished(part: Any) -> Any:
    if isinstance(part, Spool):
        return StoredLabels(part.finish().span, part.length)
    return part.labels() if isinstance(part, TextSpool) else part


def _with_word(word: str, texts: Array, marks: Array) -> Array:
    return np.where(marks, np.array(word, object), texts)


def collectors(
    labels: Collection[str], request: Request, missing: Collection[str], decimal: str = "."
) -> dict[str, Any]:
    """A collector for each label. `missing` are the texts that stand for no value."""

    def collector(label: str) -> Any:
        if label in ("target", "groups"):
            return LabelCollector(request, missing, decimal)
        if label.startswith(OBS):
            return AnnotationCollector(request, missing, decimal, label.removeprefix(OBS))
        return IdCollector(request)

    return {label: collector(label) for label in labels}
