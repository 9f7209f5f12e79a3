"""The annotations of several files, one under another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.data.annotations import Annotation, Annotations, Kind
from dimpipe.data.dates import local_times
from dimpipe.data.levels import Spellings
from dimpipe.storage.labels import StoredLabels, as_text, common_type, joined_labels, mapped_labels


def concatenate_tables(tables: Sequence[Annotations], lengths: Sequence[int]) -> Annotations:
    """Tables one under another. Where one lacks a column, it has gaps."""
    kinds: dict[str, Kind] = {}
    for table in tables:
        kinds |= {name: kind for name, kind in table.kinds.items() if name not in kinds}
    return Annotations.lazy(kinds, partial(_concatenated, tables, lengths))


def all_gaps(length: int) -> Annotation:
    return Annotation(np.broadcast_to(np.int8(-1), length), np.empty(0, object))


def _concatenated(
    tables: Sequence[Annotations], lengths: Sequence[int], names: Sequence[str]
) -> dict[str, Annotation]:
    opened = [table.opened(name for name in names if name in table.kinds) for table in tables]
    return {name: _concatenate([part.get(name) for part in opened], lengths) for name in names}


def _concatenate(parts: Sequence[Annotation | None], lengths: Sequence[int]) -> Annotation:
    """Parts of unlike kinds become text. None, or a category with no level, is all gaps."""
    filled = [None if one is None or _has_no_level(one) else one for one in parts]
    filled = _on_one_clock(_in_one_spelling(filled))
    known = [one for one in filled if one is not None]
    if not known:
        return all_gaps(sum(lengths))
    kinds = {(one.kind, one.attributes.get("calendar")) for one in known}
    dtype: DType
    levels, attributes = None, known[0].attributes
    if kinds == {("category", None)}:
        levels, dtype = _all_levels(known), np.dtype(np.int32)
    elif len(kinds) > 1:
        dtype, attributes = np.dtype(object), {}
    elif known[0].kind == "date":
        dtype = np.result_type(*(one.values.dtype for one in known))
    else:
        dtype = common_type([one.values for one in known])
    converted = [
        StoredLabels(partial(_gaps, dtype, levels is not None), length)
        if one is None
        else _converted(one, dtype, levels)
        for one, length in zip(filled, lengths, strict=True)
    ]
    return Annotation(joined_labels(converted), levels, attributes)


def _in_one_spelling(parts: list[Annotation | None]) -> list[Annotation | None]:
    """Where some parts have levels of text, the others' numbers and booleans are spelled as those.

    A text file has its types from its cells, so "2.50" is text in one month and 2.5 in the next.
    """
    worded = [one for one in parts if one is not None and _has_text_levels(one)]
    if not worded or all(one is None or _has_text_levels(one) for one in parts):
        return parts
    spellings = Spellings(_all_levels(worded).tolist())
    return [one if one is None else _respelled(one, spellings) for one in parts]


def _has_text_levels(annotation: Annotation) -> bool:
    return annotation.levels is not None and annotation.levels.dtype.kind == "O"


def _respelled(part: Annotation, spellings: Spellings) -> Annotation:
    if _has_text_levels(part) or part.kind == "text":
        return part
    if part.levels is not None:
        return replace(part, levels=np.array([*map(spellings, as_text(part.levels))], object))
    return Annotation(part.mapped(partial(_respelled_texts, spellings)))


def _respelled_texts(spellings: Spellings, band: Annotation) -> Array:
    return np.array([text and spellings(text) for text in band.texts()], object)


def _on_one_clock(parts: list[Annotation | None]) -> list[Annotation | None]:
    """If some dates have no time zone, the others lose theirs: each keeps its clock's time."""
    if all(one is None or "timezone" in one.attributes for one in parts):
        return parts
    return [
        Annotation(mapped_labels(partial(local_times, attributes=one.attributes), one.values))
        if one is not None and "timezone" in one.attributes
        else one
        for one in parts
    ]


def _has_no_level(annotation: Annotation) -> bool:
    return annotation.levels is not None and not len(annotation.levels)


def _all_levels(categories: Sequence[Annotation]) -> Array:
    """The levels of them all, in the order in which they first appear."""
    each: Any = [one.levels for one in categories]
    alike = len({levels.dtype.kind for levels in each}) == 1
    every = np.concatenate(each if alike else [as_text(levels) for levels in each])
    return every[np.sort(np.unique(every, return_index=True)[1])]


def _converted(part: Annotation, dtype: DType, levels: Array | None) -> Any:
    """A part's values in the common type; or its codes, into the common levels."""
    if levels is None and dtype.kind == "O":
        return part.mapped(Annotation.texts)
    if levels is None:
        return mapped_labels(partial(_cast, dtype), part.values)
    assert part.levels is not None
    codes = {level: code for code, level in enumerate(as_text(levels))}
    recoded = np.array([*(codes[level] for level in as_text(part.levels)), -1], dtype)
    return mapped_labels(recoded.take, part.values)


def _cast(dtype: DType, values: Array) -> Array:
    cast = values.astype(dtype, copy=False)
    return np.ma.filled(cast, np.nan) if dtype.kind == "f" else cast


def _gaps(dtype: DType, codes: bool, start: int, stop: int) -> Array:
    if codes:
        return np.full(stop - start, -1, dtype)
    if dtype.kind in "iu":
        return np.ma.masked_array(np.zeros(stop - start, dtype), True)
    return np.full(stop - start, None).astype(dtype)
