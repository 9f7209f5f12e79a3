"""Stacks several files as one dataset, lining up their columns and annotations as `join` says."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.alignment import Features
from dimpipe.data.annotations import Annotations
from dimpipe.data.concatenation import all_gaps, concatenate_tables
from dimpipe.data.dataset import ROW_LABELS, Dataset
from dimpipe.data.implied_zeros import INDEX, with_implied_zeros
from dimpipe.data.lookup import has_row_annotation
from dimpipe.data.schema import Schema
from dimpipe.data.variants import like_variants
from dimpipe.errors import DataError, listing
from dimpipe.io.request import Request
from dimpipe.io.tables.roles import left_out
from dimpipe.stats.column_stats import column_stats
from dimpipe.storage.calls import NO_CALL, Calls, narrow_form
from dimpipe.storage.labels import as_text, concatenate_labels, in_bands, is_long, mapped_labels
from dimpipe.storage.source import Source
from dimpipe.storage.stacked import StackedPart, StackedSource
from dimpipe.units import counted

_DECIMAL = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def stack(parts: Sequence[Dataset], request: Request) -> Dataset:
    """The parts one under another, with their columns in the order in which they first appear."""
    name, join = request.options.path, request.options.join
    parts = _harmonized(parts, join)
    # A notice that holds for every file is given once.
    notices = {text.removeprefix(part.name): text for part in parts[::-1] for text in part.notices}
    notices |= {text: text for text in _join_annotations(name, parts, request)}
    parts = _without_stray_empty_columns(parts)
    if join == "inner":
        parts, notices[join] = _common_columns(name, parts)
    if join == "outer" and all(part.columns is not None for part in parts):
        stacked = padded(name, parts, np.array(list(_all_names(parts)), object))
    else:
        first = parts[0]
        parts = [first, *(_lined_up(part, first) for part in parts[1:])]
        sources = [StackedPart(part.source, part.view.columns) for part in parts]
        stacked = Dataset(
            _stacked_source(sources, name, first.shape[1]),
            first.columns,
            grid=first.grid,
            var=first.var,
            schema=_common_schema(parts),
        )
    labels: dict[str, Any] = {}
    for label in ROW_LABELS:
        lacking = [part.name for part in parts if getattr(part, label) is None]
        if not lacking:
            each = [getattr(part, label) for part in parts]
            labels[label] = concatenate_labels(each if label == "ids" else _in_one_spelling(each))
        elif len(lacking) < len(parts):
            notices[label] = f"{lacking[0]} has no {label}, so the other files' are left out."
    names = dict.fromkeys(key for part in parts for key in part.keys)
    lengths = [part.source.shape[0] for part in parts]
    source_obs = concatenate_tables([part.source_obs for part in parts], lengths)
    notices["times"] = _shared_times(name, parts, source_obs)
    return replace(
        stacked,
        notices=(*filter(None, notices.values()), *stacked.notices),
        keys={key: concatenate_labels([_key(part, key) for part in parts]) for key in names},
        keep=_kept_rows(parts),
        source_obs=source_obs,
        own_obs=tuple(dict.fromkeys(key for part in parts for key in part.own_obs)),
        **labels,
    )


def _in_one_spelling(labels: list[Any]) -> list[Any]:
    """If only some files' labels are text, the others' numbers are spelled alike: 7 as "007"."""
    texts = [one for one in labels if one.dtype.kind == "O"]
    if len(texts) in (0, len(labels)):
        return labels
    spellings = {}
    for text in filter(_DECIMAL.fullmatch, _distinct_in_bands(texts)):
        if (plain := format(Decimal(text).normalize(), "f")) != text:
            spellings[plain] = text
    for text in _distinct_in_bands(texts):  # a number that is also written plainly stays so
        spellings.pop(text, None)
    respell = partial(_respelled, spellings)
    return [one if one.dtype.kind == "O" else mapped_labels(respell, one) for one in labels]


def _distinct_in_bands(labels: list[Any]) -> Iterator[str]:
    for band in chain.from_iterable(map(in_bands, labels)):
        yield from dict.fromkeys(band.tolist())


def _respelled(spellings: dict[str, str], numbers: Array) -> Array:
    return np.array([spellings.get(text, text) for text in as_text(numbers)], object)


def _kept_rows(parts: Sequence[Dataset]) -> Array | None:
    """The mask over the stack's rows, if a reader has left out any of a part's."""
    if all(part.keep is None for part in parts):
        return None
    masks = [np.ones(part.shape[0], bool) if part.keep is None else part.keep for part in parts]
    return concatenate_labels(masks)


def _shared_times(name: str, parts: Sequence[Dataset], obs: Annotations) -> str:
    """A notice if files of maps overlap in time. That is no error: an ensemble's members do."""
    ends = np.cumsum([part.shape[0] for part in parts])
    if parts[0].grid is None or is_long(ends[-1]):
        return ""
    own = obs.opened(key for key in parts[0].own_obs if key in obs)
    time = next((one for one in own.values() if one.kind == "date"), None)
    if time is None or time.gaps().any():
        return ""
    each = [np.unique(times) for times in np.split(time.values[:], ends[:-1])]
    times, files = np.unique(np.concatenate(each), return_counts=True)
    if not len(shared := times[files > 1]):
        return ""
    return (
        f"{name}: the files overlap at {counted(len(shared), 'time')}, first at "
        f"{replace(time, values=shared[:1]).texts()[0]}. Each file's rows are kept."
    )


def _harmonized(parts: Sequence[Dataset], join: str) -> list[Dataset]:
    """The parts, with one name and allele for each variant, and with the zeros that they imply."""
    if all(INDEX in part.var for part in parts):
        names = np.array(sorted(_all_names(parts), key=int), object)
        return [with_implied_zeros(part, names) for part in parts]
    harmonized: list[Dataset] = []
    for part in parts:
        for earlier in harmonized if join == "outer" else harmonized[:1]:
            if earlier.columns is not None:
                part = like_variants(part, earlier.var, earlier.columns, earlier.name)
        harmonized.append(part)
    return harmonized


def _stacked_source(parts: list[StackedPart], name: str, width: int) -> Source:
    if not all(isinstance(part.source, Calls) for part in parts):
        return StackedSource(parts, name, width)
    counts = [replace(part, source=narrow_form(part.source)) for part in parts]
    return Calls(StackedSource(counts, name, width, gap=NO_CALL))


def _all_names(parts: Sequence[Dataset]) -> Counter[str]:
    """How many of the parts have each column."""
    each = (() if part.columns is None else dict.fromkeys(part.columns.tolist()) for part in parts)
    return Counter(name for names in each for name in names)


def _common_columns(name: str, parts: Sequence[Dataset]) -> tuple[Sequence[Dataset], str]:
    """The parts with only the columns that all have, and a notice of the others."""
    counts = _all_names(parts)
    others = [column for column, count in counts.items() if count < len(parts)]
    if not others or any(part.columns is None for part in parts):
        return parts, ""
    if len(others) == len(counts):
        raise DataError(
            f"{name}: no column is in every file. Give them the same names, or leave out a file."
        )
    common = [
        part.select_columns(np.flatnonzero(~_among(part.columns, others)))
        for part in parts
        if part.columns is not None
    ]
    return common, left_out(name, others, "for being absent from some file")


def padded(name: str, parts: Sequence[Dataset], names: Array) -> Dataset:
    """The parts' values under these columns, with zeros or gaps for those that a part lacks."""
    sources, incomplete, cells, seen = [], np.zeros(len(names), bool), 0, 0
    origins = np.full(len(names), -1)  # each column's first place among all the parts' columns
    for part in parts:
        _check_alike(part, parts[0])
        assert part.columns is not None
        own = part.columns.tolist()
        present, taken = _among(names, own), np.full(len(names), -1)
        taken[present] = Features(names[present], None, parts[0].name).positions(part.name, own)
        origins = np.where(present & (origins < 0), seen + taken, origins)
        if part.view.columns is not None:
            taken[present] = part.view.columns[taken[present]]
        sources.append(StackedPart(part.source, taken))
        incomplete |= ~present
        cells += part.shape[0] * int(np.count_nonzero(~present))
        seen += len(own)
    tables, widths = [part.var for part in parts], [part.shape[1] for part in parts]
    var = concatenate_tables([*tables, Annotations()], [*widths, 1]).select(origins)
    filling = "zeros" if parts[0].sparse else "missing"
    notice = (
        f"{name}: {counted(int(incomplete.sum()), 'column')} absent from some rows: "
        f"{listing(names[incomplete])}. Their {counted(cells, 'cell')} there count as "
        f"{filling}."
    )
    source = _stacked_source(sources, name, len(names))
    schema = _joined_schema(parts, names)
    return Dataset(source, names, notices=(notice,) if cells else (), var=var, schema=schema)


def _joined_schema(parts: Sequence[Dataset], names: Array) -> Schema | None:
    """The type of each of these columns, if the parts that have it agree."""
    types: dict[str, str] = {}
    for part in parts:
        if part.schema is None or part.columns is None:
            return None
        for name, own in zip(part.columns, part.schema.types, strict=True):
            types[name] = own if types.get(name, own) == own else ""
    return Schema.of_types([types.get(name, "") for name in names])


def _among(names: Array, others: Sequence[str]) -> Array:
    known = set(others)
    return np.array([name in known for name in names.tolist()], bool)


def _common_schema(parts: Sequence[Dataset]) -> Schema | None:
    """The types on which the lined-up parts agree."""
    schemas = [part.schema for part in parts if part.schema is not None]
    if len(schemas) < len(parts):
        return None
    agreed = np.all([schema.types == schemas[0].types for schema in schemas], axis=0)
    return replace(schemas[0], types=np.where(agreed, schemas[0].types, "").astype(object))


def _key(part: Dataset, name: str) -> Any:
    """One of a part's `keys`, or blanks if it has no such column."""
    return part.keys.get(name, np.broadcast_to(np.array("", object), part.shape[0]))


def _without_stray_empty_columns(parts: Sequence[Dataset]) -> list[Dataset]:
    """Drop the columns that only some parts have, where they hold no value.

    A column of text is left out of one file, but passes for a feature in a file where it is empty.
    """
    names = [part.columns for part in parts if part.columns is not None]
    if len(names) < len(parts):
        return list(parts)
    common = set.intersection(*map(set, names))
    kept = []
    for part, own in zip(parts, names, strict=True):
        stray = np.array([name not in common for name in own])
        if (common or part.source_obs) and stray.any():
            others = part.select_columns(np.flatnonzero(stray))
            if not part.source.readable or (column_stats(others).missing == part.shape[0]).all():
                part = part.select_columns(np.flatnonzero(~stray))
        kept.append(part)
    return kept


def _check_alike(part: Dataset, first: Dataset) -> None:
    if (part.columns is None) != (first.columns is None) or part.sparse != first.sparse:
        raise DataError(
            f"{part.name} ({_kind(part)}) cannot be stacked under {first.name} ({_kind(first)}). "
            "Save both in one way."
        )


def _lined_up(part: Dataset, first: Dataset) -> Dataset:
    _check_alike(part, first)
    lined_up = Features.of(first, first.name).taken_from(part)
    if part.columns is not None and first.columns is not None and part.shape[1] > first.shape[1]:
        extra = sorted(set(part.columns) - set(first.columns))
        raise DataError(
            f"{part.name} has columns that {first.name} lacks: {listing(extra)}. Under "
            '"input", set "join: inner" for the common ones, or "join: outer" for all.'
        )
    if not part.shape[1] == lined_up.shape[1] == first.shape[1]:
        raise DataError(
            f"{part.name} has {part.shape[1]:,} columns, but {first.name} has {first.shape[1]:,}. "
            "Leave one of them out."
        )
    return lined_up


def _kind(data: Dataset) -> str:
    layout = "sparse" if data.sparse else "dense"
    names = "no column names" if data.columns is None else "column names"
    return f"{layout}, with {names}"


def _join_annotations(name: str, parts: Sequence[Dataset], request: Request) -> list[str]:
    """Refuse, leave out or count the annotations that only some parts have. Returns the notices."""
    options, notices = request.options, []
    automatic = list(request.table_order) if options.categorical == "auto" else []
    for column in dict.fromkeys([*automatic, *request.annotations]):
        others = [part for part in parts if column not in part.source_obs.kinds]
        if not 0 < len(others) < len(parts):
            continue
        having = next(part for part in parts if column in part.source_obs.kinds)
        for part in others:
            _check_not_numbers(part, column, having)
        if not (lacking := [part for part in others if not has_row_annotation(part, column)]):
            continue
        optional = "keep" in request.optional and column in options.keep
        if options.join == "exact" and not optional:
            raise DataError(
                f'{lacking[0].name} has no column "{column}", which {having.name} has. Add or '
                'rename it; or, to take it as missing there, set "join: outer" under "input".'
            )
        if options.join == "inner" and column in automatic:
            request.table_order.remove(column)
            notices.append(left_out(name, [column], "for being absent from some file"))
        else:
            notices.append(_absent(name, column, sum(part.shape[0] for part in lacking)))
    return notices


def _check_not_numbers(part: Dataset, column: str, having: Dataset) -> None:
    """A feature of that name passes only if it is empty, and so shows no type."""
    if part.columns is None or column not in part.columns or not part.source.readable:
        return
    values = part.select_columns([part.columns.tolist().index(column)])
    if column_stats(values).missing[0] < part.shape[0]:
        raise DataError(
            f'The column "{column}" holds numbers in {part.name}, but not in {having.name}. If '
            'they are codes, list it under "categorical"; otherwise correct or "exclude" it.'
        )


def with_absent_categories(data: Dataset, request: Request) -> Dataset:
    """New rows with gaps for each category of a model that, under `join: outer`, they lack."""
    absent = [one for one in request.options.categorical if not has_row_annotation(data, one)]
    if not absent or request.options.join != "outer":
        return data
    gaps = Annotations(dict.fromkeys(absent, all_gaps(data.source.shape[0])))
    notices = (_absent(data.name, column, data.shape[0]) for column in absent)
    return replace(data, source_obs=data.source_obs | gaps, notices=(*data.notices, *notices))


def _absent(name: str, column: str, rows: int) -> str:
    return f'{name}: "{column}" is absent from {counted(rows, "row")}, where it counts as missing.'
