"""Refuses inputs with which an evaluation would test on rows that it has trained on."""

from pathlib import PurePath
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, JobError
from dimpipe.io.csv.cells import MISSING
from dimpipe.io.files import real_paths
from dimpipe.io.options import Input
from dimpipe.io.request import check_memory
from dimpipe.storage.labels import in_bands
from dimpipe.units import counted

_BLANKS = frozenset(MISSING)
# An id's 64-bit hash, and one boolean from comparing the sorted hashes.
_BYTES_PER_ID = 9


def check_disjoint(training: Input, test: Input) -> None:
    """Refuse test rows that are among the training rows, as under a glob or a folder."""
    if test.array != training.array or _picks_other_rows(training, test):
        return
    known = real_paths(training.paths)
    folders = {place for place in known if not place.endswith(".zarr")}
    for place in real_paths(test.paths):
        if place in known or not folders.isdisjoint(map(str, PurePath(place).parents)):
            raise JobError(
                f"evaluate: the test input {test.path} is also read as part of the input "
                f"{training.path}, so its rows would not be held out. Leave it out of the input, "
                'or hold out a share, as in "test: 0.2".'
            )


def _picks_other_rows(training: Input, test: Input) -> bool:
    same_data = (test.paths, test.array) == (training.paths, training.array)
    return same_data and test.where != training.where


def check_rows_disjoint(training: Input, test: Input, rows: Dataset, test_rows: Dataset) -> None:
    """Refuse a row that the conditions of both keep, where both read the same data."""
    if _picks_other_rows(training, test) and (shared := int(rows.rows_left_in(test_rows).sum())):
        raise JobError(
            f"evaluate: {counted(shared, 'row')} of {rows.name} would be both trained and tested "
            'on. Give the input and the test conditions under "where" that exclude each other.'
        )


def check_ids(data: Dataset) -> None:
    """Refuse ids that repeat, since their rows may be measurements of one subject."""
    for name, ids in data.keys.items():
        needed = data.held_bytes + _BYTES_PER_ID * len(ids)
        check_memory(f'{data.name}: looking for repeats in "{name}"', needed)
        if (repeated := _repeated(ids)) is not None:
            raise DataError(
                f'{data.name}, column "{name}": "{repeated}" is on several rows, so evaluation '
                'would test on subjects that it has trained on. Under "input", set '
                f'"groups: {name}" to keep such rows in one fold, or "exclude: {name}" if they '
                "are independent."
            )


def _repeated(ids: Any) -> Any:
    """An id that is on several rows, or None."""
    hashes, count = np.empty(len(ids), np.int64), 0
    for band in in_bands(ids):
        own = _hashed(_present(band))
        hashes[count : count + len(own)] = own
        count += len(own)
    hashes = hashes[:count]
    hashes.sort()
    repeats = hashes[1:] == hashes[:-1]
    if not repeats.any():
        return None
    wanted = hashes[repeats.argmax()]
    bands = map(_present, in_bands(ids))
    return next(one for band in bands for one in band[_hashed(band) == wanted])


def _present(ids: Array) -> Array:
    if ids.dtype.kind != "O":
        return ids
    return ids[np.fromiter((one not in _BLANKS for one in ids.tolist()), bool, len(ids))]


def _hashed(ids: Array) -> Array:
    if ids.dtype.kind != "O":
        return ids
    return np.fromiter(map(hash, ids.tolist()), np.int64, len(ids))
