"""Refuses to divide rows whose ids repeat, since they may be measurements of one subject."""

from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.csv.cells import MISSING
from dimpipe.io.request import check_memory
from dimpipe.storage.labels import in_bands

_BLANKS = frozenset(MISSING)
# An id's hash, and its place in the comparison.
_BYTES_PER_ID = 9


def check_ids(data: Dataset) -> None:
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
