"""Arrow columns as typed annotations, kept in scratch if they are long."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Kind
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.io.tables.arrow import (
    cast_early,
    from_numbers,
    from_texts,
    nulls,
    numbers,
    stored_numbers,
    unchunked,
)
from dimpipe.io.tables.texts import TextSpool
from dimpipe.io.tables.written_dates import date_parser
from dimpipe.storage.labels import BAND, labels_from
from dimpipe.storage.scratch import Room, Spool
from dimpipe.storage.stored import Stored

Bands = Callable[[], Iterator[Any]]
"""Reads a column from its start, as Arrow arrays."""
Parser = Callable[[Any], Any]
"""Turns text into another type, or raises `ArrowInvalid`."""

ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
# Codes such as "007", and integers too long for float64, would not survive as numbers.
_NOT_A_QUANTITY = "^[-+]?0[0-9]|^[-+]?[0-9]{16,}$"
_TOO_PRECISE = r"[1-9](\.?[0-9]){14,}\.?[1-9]"
_DATE_TYPES = [
    pa.date32(),
    *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "us", "ns")),
]


def kind_of(arrow_type: Any) -> Kind | None:
    """The kind of annotation that a column of this type makes, or None if it makes none."""
    types = pa.types
    if (
        types.is_floating(arrow_type)
        or types.is_integer(arrow_type)
        or types.is_decimal(arrow_type)
    ):
        return "number"
    if types.is_dictionary(arrow_type):
        return kind_of(arrow_type.value_type) and "category"
    if types.is_boolean(arrow_type) or types.is_null(arrow_type):
        return "category"
    if types.is_temporal(arrow_type) and not types.is_interval(arrow_type):
        return "date" if types.is_date(arrow_type) or types.is_timestamp(arrow_type) else "text"
    return "text" if str(arrow_type) in ("string", "large_string", "string_view") else None


def typed_annotation(bands: Bands, request: Request) -> Annotation:
    """A column of a format that has types. `stored_as` notes one that NumPy lacks."""
    kind = next(bands()).type
    if request.options.missing_values:
        bands = partial(_without_codes, bands, request.options)
    room = _room(request)
    if pa.types.is_dictionary(kind) or pa.types.is_null(kind):
        ordered = {"ordered": True} if getattr(kind, "ordered", False) else {}
        return replace(_category(bands, room, None) or _text(bands, room), attributes=ordered)
    if kind_of(kind) != "text" and not pa.types.is_decimal(kind):
        return _fixed_width(bands(), room)
    texts = partial(_as_text, bands)
    parsers = [exact_integers, _short_floats] if pa.types.is_decimal(kind) else [_exact_days]
    stored_as = "text" if "string" in str(kind) else str(kind)
    return replace(_parsed(texts, parsers, room), attributes={"stored_as": stored_as})


def _room(request: Request) -> Room:
    """A column of more than one band of numbers goes to scratch."""
    room = request.room
    return replace(room, memory=min(room.memory, 8 * BAND // request.files))


def _without_codes(bands: Bands, options: Input) -> Iterator[Any]:
    """The bands with nulls for the `missing_values`, which a text table's cells are held to too."""
    for band in bands():
        plain = band.cast(band.type.value_type) if pa.types.is_dictionary(band.type) else band
        if kind_of(plain.type) == "number":
            precision = np.float32 if pa.types.is_float32(plain.type) else np.float64
            coded = np.isin(numbers(plain), np.array(options.missing_numbers, precision))
        else:
            found = pc.is_in(plain.cast(pa.large_string()), from_texts(options.missing_values))
            coded = _stored(unchunked(found))
        rows = from_numbers(np.arange(len(band)))
        yield band.take(pc.if_else(from_numbers(coded), pa.nulls(1, rows.type)[0], rows))


class AnnotationCollector:
    """Gathers a column of a text table, and gives it the narrowest type that all its cells have."""

    def __init__(self, request: Request, missing: Collection[str], decimal: str, name: str) -> None:
        self.room, self.name = _room(request), name
        self.texts, self.missing = TextSpool(self.room), {"", *missing}
        self.classes = class_words(request, missing)
        self.parsers: list[Parser] = [
            exact_integers,
            partial(_floats, decimal),
            _booleans,
            *(partial(cast_early, kind=kind) for kind in _DATE_TYPES),
        ]

    def append(self, column: Any) -> None:
        self.texts.append(column)

    def finish(self) -> Annotation:
        bands = partial(self._bands, self.missing)
        parsers = self.parsers
        if dates := date_parser(self.name, bands):
            parsers = [dates]
        found = _parsed(
            bands, parsers, self.room, partial(self._bands, self.missing - self.classes)
        )
        is_text = found.levels is not None and found.levels.dtype.kind == "O"
        return replace(found, attributes={"stored_as": "text"}) if is_text else found

    def _bands(self, missing: Collection[str]) -> Iterator[Any]:
        for text in self.texts.bands():
            yield pc.if_else(pc.is_in(text, from_texts(missing)), pa.nulls(1, text.type)[0], text)


def class_words(request: Request, missing: Collection[str]) -> set[str]:
    """The words that mark a gap among numbers, but among other words are a class."""
    return {"None"}.intersection(missing).difference(request.options.missing_values)


def _as_text(bands: Bands) -> Iterator[Any]:
    return (band.cast(pa.large_string()) for band in bands())


def _parsed(
    texts: Bands, parsers: Sequence[Parser], room: Room, words: Bands | None = None
) -> Annotation:
    """Text as the first parser reads it that takes every cell; failing that, a category or text.

    `words` is the column as those two see it, if it has fewer gaps.
    """
    for parse in parsers if any(band.null_count < len(band) for band in texts()) else ():
        try:
            return _fixed_width(map(parse, texts()), room)
        except pa.ArrowInvalid:
            continue
    return _category(words or texts, room, BAND) or _text(words or texts, room)


def exact_integers(text: Any) -> Any:
    return _reversible(cast_early(text, pa.int64()), text)


def _exact_days(text: Any) -> Any:
    return _reversible(cast_early(text, pa.date32()), text)


def _reversible(values: Any, text: Any) -> Any:
    if not values.cast(text.type).equals(text):
        raise pa.ArrowInvalid("the values would be written differently")
    return values


def _floats(decimal: str, text: Any, lossy: str = _NOT_A_QUANTITY) -> Any:
    if decimal != ".":
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), decimal, ".")
    values = cast_early(text, pa.float64())
    if pc.any(pc.match_substring_regex(text, lossy)).as_py():
        raise pa.ArrowInvalid("floats would lose something")
    return values


def _short_floats(text: Any) -> Any:
    return _floats(".", text, f"{_NOT_A_QUANTITY}|{_TOO_PRECISE}")


def _booleans(text: Any) -> Any:
    values = cast_early(text, pa.bool_())
    if pc.any(pc.utf8_is_digit(text)).as_py():
        raise pa.ArrowInvalid("digits are no booleans")
    return values


def _fixed_width(bands: Iterator[Any], room: Room) -> Annotation:
    """Numbers, dates or booleans."""
    values, gaps, any_gap = None, Spool(room, bool), False
    for band in bands:
        kind, stored = band.type, _stored(unchunked(band))
        values = values or Spool(room, stored.dtype)
        values.append(stored)
        gaps.append(nulls(band))
        any_gap |= band.null_count > 0
    assert values is not None
    read: Any = values.finish().span
    if any_gap:
        read = partial(_with_gaps, read, gaps.finish())
    zone = {"timezone": kind.tz} if getattr(kind, "tz", None) else {}
    return Annotation.of(labels_from(read, values.length), **zone)


def _stored(band: Any) -> Array:
    """A band in NumPy's type for it. The value at a null is arbitrary."""
    if pa.types.is_boolean(band.type):
        return stored_numbers(band.cast(pa.uint8())).view(bool)
    if pa.types.is_date(band.type):
        return stored_numbers(band.cast(pa.date32()).view(pa.int32())).astype("M8[D]")
    if pa.types.is_timestamp(band.type):
        return stored_numbers(band.view(pa.int64())).view(f"M8[{band.type.unit}]")
    return stored_numbers(band)


def _with_gaps(read: Callable[[int, int], Array], gaps: Stored, start: int, stop: int) -> Array:
    values, absent = read(start, stop), gaps.span(start, stop)
    if values.dtype.kind in "biu":
        return np.ma.masked_array(values, absent)
    return np.where(absent, np.array(None).astype(values.dtype), values)


def _category(bands: Bands, room: Room, most_levels: int | None) -> Annotation | None:
    """The column as codes, or None if it has more levels than that."""
    code_of: dict[Any, int] = {}
    codes = Spool(room, np.int32)
    for band in bands():
        coded = unchunked(band).dictionary_encode()
        levels = coded.dictionary
        plain = kind_of(levels.type) == "number" or pa.types.is_boolean(levels.type)
        own = (levels if plain else levels.cast(pa.large_string())).to_pylist()
        table = [-1 if one is None else code_of.setdefault(one, len(code_of)) for one in own]
        if most_levels is not None and len(code_of) > most_levels:
            return None
        indices = np.where(nulls(coded), len(table), stored_numbers(coded.indices).astype(np.intp))
        codes.append(np.array([*table, -1])[indices])
    texts = all(isinstance(level, str) for level in code_of)
    all_levels = np.array(list(code_of), object if texts else None)
    return Annotation(labels_from(codes.finish().span, codes.length), all_levels)


def _text(bands: Bands, room: Room) -> Annotation:
    texts, gaps = TextSpool(room, trim=False), Spool(room, bool)
    for band in bands():
        texts.append(band)
        gaps.append(nulls(band))
    return Annotation(labels_from(partial(_with_gaps, texts.reader(), gaps.finish()), gaps.length))
