"""Stacks several files as one dataset, and joins labels from another file to its rows."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.alignment import Features
from dimpipe.data.dataset import ROW_LABELS, Dataset
from dimpipe.errors import DataError, listing
from dimpipe.io.options import LabelFile
from dimpipe.io.request import check_memory
from dimpipe.stats.column_stats import column_stats
from dimpipe.storage.labels import BAND, as_text, concatenate_labels, in_bands
from dimpipe.storage.stacked import StackedPart, StackedSource

# An id's position in the sorted order, and two copies of its hash.
_BYTES_PER_ID = 40


def stack(name: str, parts: Sequence[Dataset]) -> Dataset:
    """The parts one under another, with their columns in the first part's order."""
    parts = _without_stray_empty_columns(parts)
    first = parts[0]
    parts = [first, *(_lined_up(part, first) for part in parts[1:])]
    sources = [StackedPart(part.source, part.view.columns) for part in parts]
    labels: dict[str, Any] = {}
    # A notice that holds for every file is given once.
    notices = {text.removeprefix(part.name): text for part in parts[::-1] for text in part.notices}
    for label in ROW_LABELS:
        lacking = [part.name for part in parts if getattr(part, label) is None]
        if not lacking:
            labels[label] = concatenate_labels([getattr(part, label) for part in parts])
        elif len(lacking) < len(parts):
            notices[label] = f"{lacking[0]} has no {label}, so the other files' are left out."
    names = dict.fromkeys(key for part in parts for key in part.keys)
    keys = {key: concatenate_labels([_key(part, key) for part in parts]) for key in names}
    return Dataset(
        StackedSource(sources, name, first.shape[1]),
        first.columns,
        notices=tuple(notices.values()),
        grid=first.grid,
        keys=keys,
        **labels,
    )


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
        if common and stray.any():
            others = part.select_columns(np.flatnonzero(stray))
            if not part.source.readable or (column_stats(others).missing == part.shape[0]).all():
                part = part.select_columns(np.flatnonzero(~stray))
        kept.append(part)
    return kept


def _lined_up(part: Dataset, first: Dataset) -> Dataset:
    if (part.columns is None) != (first.columns is None) or part.sparse != first.sparse:
        raise DataError(
            f"{part.name} ({_kind(part)}) cannot be stacked under {first.name} ({_kind(first)}). "
            "Save both in one way."
        )
    lined_up = Features(first.columns, first.grid, first.name).taken_from(part)
    if part.columns is not None and first.columns is not None and part.shape[1] > first.shape[1]:
        extra = sorted(set(part.columns) - set(first.columns))
        raise DataError(
            f"{part.name} has columns that {first.name} lacks: {listing(extra)}. Choose the common "
            'ones with "columns" under "input".'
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


def join(data: Dataset, label: str, file: LabelFile, values: Any, ids: Any) -> Dataset:
    """Attach the `values` of another file as a label: by id if both have ids, else by position."""
    if label != "ids" and ids is not None and data.ids is not None:
        return data.labelled(label, values[_positions(data, file.path, ids)])
    if label != "ids" and file.id is not None:
        raise DataError(
            f'{data.name} has no ids to match with "{file.id}" of {file.path}. Name them as "id" '
            'under "input".'
        )
    if len(values) != data.shape[0]:
        raise DataError(
            f"{file.path} has {len(values):,} values for the {data.shape[0]:,} rows of "
            f'{data.name}. Give both files an "id" to be joined by, or the same rows.'
        )
    lacking = data.name if data.ids is None else file.path
    notice = f"{file.path} is matched to the rows by position, since {lacking} has no ids."
    return replace(data.labelled(label, values), notices=(*data.notices, notice))


def _positions(data: Dataset, name: str, ids: Any) -> Array:
    """The position among `ids` of each row's id.

    Ids are compared as text, by their 128-bit hashes, so that neither side need be in memory.
    """
    assert data.ids is not None
    check_memory(f"{name}: matching its ids", _BYTES_PER_ID * len(ids) + 8 * len(data.ids))
    hashes = np.empty(len(ids), "S16")
    for number, band in enumerate(in_bands(ids)):
        hashes[number * BAND : (number + 1) * BAND] = _hashed(band)
    order = np.argsort(hashes, kind="stable")
    hashes.sort()
    if len(repeats := np.flatnonzero(hashes[1:] == hashes[:-1])):
        raise DataError(
            f'{name}: the id "{ids[int(order[repeats[0]])]}" is on several rows. Keep one of them.'
        )
    positions = np.empty(len(data.ids), np.intp)
    for number, band in enumerate(in_bands(data.ids)):
        wanted = _hashed(band)
        found = np.minimum(np.searchsorted(hashes, wanted), len(hashes) - 1)
        if len(absent := np.flatnonzero(hashes[found] != wanted)):
            row = data.source.describe_row(number * BAND + int(absent[0]))
            raise DataError(
                f'{data.name}, {row}: the id "{band[absent[0]]}" is not in {name}, whose first is '
                f'"{ids[0]}". Add it there, or name the right columns as "id".'
            )
        positions[number * BAND : (number + 1) * BAND] = order[found]
    return positions


def _hashed(ids: Array) -> Array:
    digests = (blake2b(text.encode(), digest_size=16).digest() for text in as_text(ids).tolist())
    return np.frombuffer(b"".join(digests), "S16")
