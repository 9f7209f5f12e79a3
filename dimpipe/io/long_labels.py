"""Puts a long target or groups where any block can read its part cheaply: on scratch.

The workers read each once where it lies. Few distinct values become codes, of a byte or two for
each row. Many numbers are copied. Many texts stay where they are, and their hashes are written.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.io.columns import whole_if_possible
from dimpipe.io.request import Request
from dimpipe.storage.labels import (
    StoredLabels,
    hashed,
    is_long,
    mapped_labels,
    persisted,
    sum_bands,
)
from dimpipe.storage.tally import places_in, tally


def with_persisted_labels(data: Dataset, request: Request) -> Dataset:
    """The dataset with its target and groups in memory if they are short, and else on scratch."""
    for label in ("target", "groups"):
        if not isinstance(values := getattr(data, label), StoredLabels):
            continue
        if not is_long(len(values)):
            data = data.labelled(label, whole_if_possible(values[:]))
        elif values.levels is None and not (request.once or label in request.guessed):
            data = data.labelled(label, on_scratch(values))
    return data


def on_scratch(labels: StoredLabels) -> Any:
    """Long labels as codes if few are distinct, and else as a copy or with their hashes."""
    text = labels.dtype.kind == "O"
    keys = persisted(hashed(labels) if text else labels)
    if (found := tally(keys)) is None:
        return replace(labels, hashes=keys) if text else keys
    codes = persisted(mapped_labels(partial(places_in, found.values), keys))
    if not text:
        return replace(codes, levels=whole_if_possible(found.values))
    of_band = partial(_FirstRows.of, len(found.values))
    firsts = sum_bands(of_band, codes, StoredLabels(np.arange, len(codes)))
    return replace(codes, levels=labels[firsts.rows])


@dataclass(eq=False)
class _FirstRows:
    rows: Array
    """The first that has each code."""

    @classmethod
    def of(cls, count: int, codes: Array, rows: Array) -> Self:
        firsts = np.full(count, np.iinfo(rows.dtype).max)
        np.minimum.at(firsts, codes, rows)
        return cls(firsts)

    def __iadd__(self, other: Self) -> Self:
        np.minimum(self.rows, other.rows, out=self.rows)
        return self
