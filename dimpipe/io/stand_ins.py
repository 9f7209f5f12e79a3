"""What a plan takes in place of labels that would be slow to read."""

from dataclasses import replace
from typing import Any

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.io.request import Request
from dimpipe.storage.labels import labels_from

# More values than this, most of them seen once, are measurements and will not come again.
_FEW_VALUES = 20


def stand_in(request: Request, label: str, seen: Any, rows: int) -> Any:
    """Labels for every row, of the same kind as those that were `seen`."""
    request.guessed.add(label)
    if label not in ("target", "groups"):
        return labels_from(np.arange, rows)
    seen = np.asarray(seen)
    values = np.unique(seen[seen != ""] if seen.dtype.kind == "O" else seen[np.isfinite(seen)])
    if values.dtype.kind in "iu" and len(values) > max(_FEW_VALUES, len(seen) // 2):
        return np.arange(rows)
    return np.resize(values, rows) if len(values) else np.zeros(rows, np.int64)


def benefit_of_doubt(data: Dataset, request: Request) -> Dataset:
    """The first rows of a sorted file show one class or one group, which is no cause to refuse."""
    if "groups" in request.guessed and data.groups is not None:
        data = replace(data, groups=None, reader_bytes=data.reader_bytes + data.groups.nbytes)
    if "target" not in request.guessed or data.target is None:
        return data
    target = data.target
    if (target == target[0]).all():
        other = f"not {target[0]}" if target.dtype.kind == "O" else target[0] == 0
        target = np.resize(np.array([target[0], other], target.dtype), len(target))
    notice = f"{data.name}: the target is judged from a part of it. A run may find more classes."
    return replace(data, target=target, notices=(*data.notices, notice))
