"""Exact sums of genotype calls, from their one-byte form. One pass serves several steps."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.stats.column_stats import count_marks, reduce_by_column
from dimpipe.storage.calls import NO_CALL, Calls, narrow_form

# Any edit makes a new dataset, so these cannot go stale.
_KNOWN: WeakKeyDictionary[Dataset, Array] = WeakKeyDictionary()


def are_calls(data: Dataset) -> bool:
    return isinstance(data.source, Calls) and data.has_stored_values and data.weights is None


def call_sums(data: Dataset) -> Array:
    """Four rows: each column's count of gaps, count of non-zeros, sum, and sum of squares."""
    if has_sums(data):
        return _KNOWN[data]
    counts = replace(data, source=narrow_form(data.source))
    footprint = Footprint(cell=2, summary=32 * data.shape[1])
    return reduce_by_column(counts, _sums, footprint, label="counting alleles")


def has_sums(data: Dataset) -> bool:
    return data in _KNOWN


def with_sums(data: Dataset, sums: Array) -> Dataset:
    """The same dataset, for which `call_sums` gives these with no pass."""
    data = replace(data)
    _KNOWN[data] = sums
    return data


def filled_moments(rows: int, sums: Array, fill: Array) -> Moments:
    """The moments of the columns once their gaps hold `fill`."""
    missing, _, total, squares = sums
    present = np.maximum(rows - missing, 1)
    mean = total / present
    gap = fill - mean
    scatter = squares - total * mean + gap**2 * missing * (rows - missing) / rows
    offset = gap * missing / rows
    magnitude = np.abs(mean + offset) + np.sqrt(scatter / rows)
    return Moments(rows, mean, scatter, offset=offset, magnitude=magnitude)


def _sums(block: Block) -> Array:
    sums = np.zeros((4, block.shape[1]))
    sums[0] = count_marks(block.raw == NO_CALL, axis=0)
    for value in range(1, int(block.raw.max()) + 1):
        sums[1:] += np.outer([1, value, value**2], count_marks(block.raw == value, axis=0))
    return sums
