"""Gathers a table's ids, target and groups from Arrow columns, a piece at a time."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.io.columns import whole_if_possible
from dimpipe.io.request import Request
from dimpipe.io.tables.annotations import AnnotationCollector, class_words
from dimpipe.io.tables.arrow import cast_early, from_numbers, from_texts, nulls, stored_numbers
from dimpipe.io.tables.roles import OBS
from dimpipe.io.tables.texts import EMPTY, TextSpool, plain_text
from dimpipe.storage.labels import as_text, common_type, in_bands, labels_from, with_missing
from dimpipe.storage.scratch import Spool

_LONG_INTEGER = "^[-+]?[0-9]{16,}$"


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
        return labels_from(self.texts.reader(), len(self.texts), self.files)


def _integers(column: Any) -> Array | None:
    """A column as int64, or None if that would change any id, as it would "007"."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_integer(column.type) and not column.null_count:
            return stored_numbers(column.cast(pa.int64()))
        text = plain_text(column)
        if (integers := cast_early(text, pa.int64())).cast(text.type).equals(text):
            return stored_numbers(integers)
    return None


class LabelCollector:
    """Gathers a target or groups: as numbers with NaN for none, or as text with "" for none."""

    def __init__(self, request: Request, missing: Collection[str], decimal: str) -> None:
        self.missing, self.decimal = from_texts(missing), decimal
        self.codes = list(request.options.missing_numbers)
        self.undecided: dict[str, list[Array]] = {one: [] for one in class_words(request, missing)}
        """The rows of each word that is a class only if the other labels are words."""
        self.length = 0
        self.parts: list[Array] = []
        self.shared: dict[str, str] = {}

    def append(self, column: Any) -> None:
        start, self.length = self.length, self.length + len(column)
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = plain_text(column)
            for word, rows in self.undecided.items():
                found = pc.indices_nonzero(pc.equal(column, from_texts([word])[0]))
                rows.append(start + stored_numbers(found).astype(np.intp))
            nothing = pa.nulls(1, column.type)[0]
            column = pc.if_else(pc.is_in(column, self.missing), nothing, column)
            if (numbers := self._numbers(column)) is None:
                coded = pc.coalesce(column, EMPTY).dictionary_encode()
                texts = self._interned(coded.dictionary.to_pylist())
                self.parts.append(texts[stored_numbers(coded.indices)])
                return
            column = numbers
        values = stored_numbers(column).copy()
        self.parts.append(with_missing(values, nulls(column) | np.isin(values, self.codes)))

    def _numbers(self, text: Any) -> Any:
        """The text as numbers, or None if a cell is no number or float64 would round it."""
        with suppress(pa.ArrowInvalid):
            return cast_early(text, pa.int64())
        with suppress(pa.ArrowInvalid):
            numbers = cast_early(pc.replace_substring(text, self.decimal, "."), pa.float64())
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
        if any(text.lower() not in ("", "true", "false") for text in self.shared):
            for word, rows in self.undecided.items():
                values[np.concatenate(rows)] = word
        return whole_if_possible(values)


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
