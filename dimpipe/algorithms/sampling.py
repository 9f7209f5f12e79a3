"""Rows drawn from the whole data set. A draw depends on the seed and the row count alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse

from dimpipe.core.block import Block
from dimpipe.core.budget import Footprint
from dimpipe.core.dataset import Dataset
from dimpipe.core.passes import reduce_blocks
from dimpipe.numerics.arrays import Array, DType, Matrix


def draw_rows(rows: int, count: int, seed: int) -> Array:
    """The positions of `count` rows, or of all if there are no more, in increasing order."""
    if count >= rows:
        return np.arange(rows)
    return np.sort(np.random.default_rng(seed).choice(rows, count, replace=False, shuffle=False))


def rows_at(data: Dataset, positions: Array) -> Dataset:
    """The rows at these positions, without their labels. Nothing is read."""
    mask = np.zeros(data.shape[0], bool)
    mask[positions] = True
    return replace(data, ids=None, target=None, groups=None).select_rows(mask)


def gathering_footprint(data: Dataset, count: int, dtype: DType) -> Footprint:
    filled = 1 if data.density is None or data.view.shift is not None else 2 * data.density
    # The parts, and then the parts beside their stack.
    size = round(count * data.shape[1] * dtype.itemsize * filled)
    return Footprint(cell=2 * dtype.itemsize, held=size, finish=size)


def gather_rows(data: Dataset, positions: Array, dtype: DType, *, label: str) -> Matrix:
    """The rows at these increasing positions, in one pass: CSR if sparse and unshifted."""
    footprint = gathering_footprint(data, len(positions), dtype)
    parts = reduce_blocks(data, partial(_drawn, positions, dtype), footprint, label=label)
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return scipy.sparse.vstack(parts, format="csr")


def _drawn(positions: Array, dtype: DType, block: Block) -> list[Matrix]:
    first, last = np.searchsorted(positions, (block.rows.start, block.rows.stop))
    if first == last:
        return []
    chosen = replace(block, raw=block.raw[positions[first:last] - block.rows.start])
    return [chosen.values(dtype).copy()]
