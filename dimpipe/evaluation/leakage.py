"""Refuses inputs with which an evaluation would test on rows that it has trained on."""

from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError, JobError
from dimpipe.io.csv.cells import MISSING
from dimpipe.io.files import real_paths
from dimpipe.io.options import Input
from dimpipe.stats.repeats import repeated_hashes
from dimpipe.storage.labels import hashed, mapped_labels
from dimpipe.storage.masks import count_true, first_true
from dimpipe.units import counted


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
    if _picks_other_rows(training, test) and (shared := count_true(rows.rows_left_in(test_rows))):
        raise JobError(
            f"evaluate: {counted(shared, 'row')} of {rows.name} would be both trained and tested "
            'on. Give the input and the test conditions under "where" that exclude each other.'
        )


def check_ids(data: Dataset) -> None:
    """Refuse ids that repeat, since their rows may be measurements of one subject."""
    for name, ids in data.keys.items():
        with reserving(data.held_bytes):
            repeated = _repeated(ids)
        if repeated is not None:
            raise DataError(
                f'{data.name}, column "{name}": "{repeated}" is on several rows, so evaluation '
                'would test on subjects that it has trained on. Under "input", set '
                f'"groups: {name}" to keep such rows in one fold, or "exclude: {name}" if they '
                "are independent."
            )


def _repeated(ids: Any) -> Any:
    """An id that is on several rows, or None."""
    hashes = hashed(ids)
    if ids.dtype.kind == "O":
        hashes = mapped_labels(partial(_without, hashed(np.array([*MISSING], object))), hashes)
    if not len(twice := repeated_hashes(hashes)):
        return None
    return ids[first_true(mapped_labels(partial(np.isin, test_elements=twice), hashes))]


def _without(blanks: Array, hashes: Array) -> Array:
    return np.where(np.isin(hashes, blanks), np.uint64(0), hashes)
