"""Several files as one dataset, their columns lined up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dimpipe.data.alignment import Features
from dimpipe.data.dataset import ROW_LABELS, Dataset
from dimpipe.errors import DataError, listing
from dimpipe.stats.column_stats import column_stats
from dimpipe.storage.labels import concatenate_labels
from dimpipe.storage.stacked import Part, StackedSource


def stack(name: str, parts: Sequence[Dataset]) -> Dataset:
    parts = _without_stray_empty_columns(parts)
    first = parts[0]
    parts = [first, *(_lined_up(part, first) for part in parts[1:])]
    sources = [Part(part.source, part.view.columns) for part in parts]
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
        reader_bytes=max(part.reader_bytes for part in parts),
        keys=keys,
        **labels,
    )


def _key(part: Dataset, name: str) -> Any:
    """Blank in a file that lacks it."""
    return part.keys.get(name, np.broadcast_to(np.array("", object), part.shape[0]))


def _without_stray_empty_columns(parts: Sequence[Dataset]) -> list[Dataset]:
    """A column of text in one file may be empty in the next, where it passes for a feature."""
    names = [part.columns for part in parts if part.columns is not None]
    if len(names) < len(parts):
        return list(parts)
    common, kept = set.intersection(*map(set, names)), []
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
    names = "no column names" if data.columns is None else "column names"
    return f"{'sparse' if data.sparse else 'dense'}, with {names}"
