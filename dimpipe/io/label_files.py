"""Joins the labels in another file to a dataset's rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from hashlib import blake2b
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.annotating import FILE, picked_rows
from dimpipe.io.columns import whole_if_possible
from dimpipe.io.long_labels import on_scratch
from dimpipe.io.options import LabelFile
from dimpipe.io.request import Request, check_memory
from dimpipe.storage.labels import StoredLabels, as_text, is_long, located_bands, mapped_labels

# An id's position in the sorted order, and two copies of its hash.
_BYTES_PER_ID = 40
# A short `str`, and the pointers to it.
_BYTES_PER_TEXT = 128


@dataclass(frozen=True, eq=False)
class Labels:
    """What a file of labels holds."""

    values: Any
    ids: Any
    column: str
    """The name of the values' column, or ""."""
    files: Annotation | None = None
    """Its column `file`, which tells apart ids that repeat between stacked files."""


def join(data: Dataset, label: str, file: LabelFile, labels: Labels, request: Request) -> Dataset:
    """Attach the values of another file as a label: by id if both have ids, else by position."""
    values, ids = labels.values, labels.ids
    if label != "ids" and ids is not None and data.ids is not None:
        picked = cache(partial(picked_rows, data, request))
        positions = _positions(data, file.path, labels, picked)
        return data.labelled(label, _taken(values, positions, file.path))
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
    if label != "ids" and ids is not None and _are_shuffled_row_numbers(ids):
        raise DataError(
            f"{file.path} has row numbers that are out of order, and {data.name} has no ids. Sort "
            "it by them if they count the data's rows; if the rows already match, remove them."
        )
    lacking = data.name if data.ids is None else file.path
    notice = f"{file.path} is matched to the rows by position, since {lacking} has no ids."
    return data.labelled(label, values).with_notices(notice)


def check_join(data: Dataset, name: str, count: int) -> None:
    """Refuse to match the rows with so many ids of another file, if that would not fit."""
    otherwise = "put the labels in the input, or in its order in a file without ids"
    needed = _BYTES_PER_ID * count + 8 * data.shape[0]
    check_memory(f"{name}: matching its ids", needed, otherwise)


def _taken(values: Any, positions: Array, name: str) -> Any:
    """`values[positions]`, in memory: as codes if they are long and have few distinct values."""
    if not isinstance(values, StoredLabels):
        return values[positions]
    if not is_long(len(values)):
        return whole_if_possible(values[:])[positions]
    values = on_scratch(values)
    if values.hashes is not None:
        check_memory(f"{name}: ordering its labels", _BYTES_PER_TEXT * len(values))
    taken = np.asarray(values.codes)[positions]
    return taken if values.levels is None else StoredLabels.of(taken, values.levels)


def _are_shuffled_row_numbers(ids: Any) -> bool:
    """Whether they are 0, 1, 2 and so on in another order, as pandas' index is after `sample`."""
    if ids.dtype.kind not in "iu":
        return False
    seen, ordered = np.zeros(len(ids), bool), True
    for rows, band in located_bands(ids):
        if band.min() < 0 or band.max() >= len(ids):
            return False
        seen[band] = True
        ordered &= np.array_equal(band, rows.start + np.arange(len(band)))
    return bool(seen.all()) and not ordered


def _positions(data: Dataset, name: str, labels: Labels, picked: Callable[[], Array]) -> Array:
    """The position among the labels of each row's id. Rows that are not `picked` need have none.

    Ids are compared as text, by their 128-bit hashes, so that neither side need be in memory.
    """
    assert data.ids is not None
    ids = labels.ids
    check_join(data, name, len(ids))
    hashes = np.empty(len(ids), "S16")
    for rows, band in located_bands(ids):
        hashes[rows] = _hashed(band)
    order = np.argsort(hashes, kind="stable")
    hashes.sort()
    if len(repeats := np.flatnonzero(hashes[1:] == hashes[:-1])):
        stacked = FILE in data.own_obs
        if stacked and labels.files is not None:
            del hashes, order, repeats
            named = replace(data, ids=_within(data.obs[FILE], data.ids), own_obs=())
            labels = replace(labels, ids=_within(labels.files, ids), files=None)
            return _positions(named, name, labels, picked)
        raise DataError(
            f'{name}: the id "{ids[int(order[repeats[0]])]}" is on several rows. Keep one of them'
            + (f', or tell them apart by a column "{FILE}".' if stacked else ".")
        )
    positions = np.empty(len(data.ids), np.intp)
    for rows, band in located_bands(data.ids):
        wanted = _hashed(band)
        found = np.minimum(np.searchsorted(hashes, wanted), len(hashes) - 1)
        absent = np.flatnonzero(hashes[found] != wanted)
        if len(absent) and len(absent := absent[picked()[rows.start + absent]]):
            row = data.source.describe_row(rows.start + int(absent[0]))
            raise DataError(
                f'{data.name}, {row}: the id "{band[absent[0]]}" is not in {name}, whose first is '
                f'"{ids[0]}". Add it there, or name the right columns as "id".'
            )
        positions[rows] = order[found]
    return positions


def _within(files: Annotation, ids: Any) -> Any:
    """Each id after its file's name, as in "a.csv/17"."""
    return mapped_labels(_prefixed, files.mapped(Annotation.texts), ids)


def _prefixed(files: Array, ids: Array) -> Array:
    pairs = zip(files, as_text(ids), strict=True)
    return np.array([f"{file}/{one}" for file, one in pairs], object)


def _hashed(ids: Array) -> Array:
    digests = (blake2b(text.encode(), digest_size=16).digest() for text in as_text(ids).tolist())
    return np.frombuffer(b"".join(digests), "S16")
