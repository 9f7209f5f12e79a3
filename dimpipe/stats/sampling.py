"""Rows drawn from the whole data set. A draw never depends on the chunks."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, DType, Matrix
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.storage.masks import mask_of_rows


def draw_rows(rows: int, count: int, seed: int) -> Array:
    """The positions of `count` rows, or of all if there are no more, in increasing order."""
    if count >= rows:
        return np.arange(rows)
    return np.sort(np.random.default_rng(seed).choice(rows, count, replace=False, shuffle=False))


def draw_stratified(classes: Array, count: int, seed: int, floor: int) -> Array:
    """The sorted positions of `count` rows, from each class in proportion. Classes count from 0.

    A rare class keeps `floor` rows, or all that it has, as long as the floors take no more than
    half of the sample. Every class keeps one row, even if that makes more than `count`.
    """
    if count >= len(classes):
        return np.arange(len(classes))
    sizes = np.bincount(classes)
    quotas = class_quotas(sizes, count, floor)
    members = np.split(np.argsort(classes, kind="stable"), np.cumsum(sizes)[:-1])
    random = np.random.default_rng(seed)
    drawn = [
        rows[random.choice(len(rows), quota, replace=False, shuffle=False)]
        for rows, quota in zip(members, quotas.tolist(), strict=True)
    ]
    return np.sort(np.concatenate(drawn))


def class_quotas(sizes: Array, count: int, floor: int) -> Array:
    """How many rows `draw_stratified` takes from classes of these sizes."""
    floor = max(min(floor, count // (2 * int(np.count_nonzero(sizes)))), 1)
    least = np.minimum(sizes, floor)
    if least.sum() >= count:
        return least
    raised = np.zeros(len(sizes), bool)
    while True:
        rate = (count - least[raised].sum()) / sizes[~raised].sum()
        short = ~raised & (rate * sizes < least)
        if not short.any():
            break
        raised |= short
    shares = np.where(raised, least, rate * sizes)
    quotas = shares.astype(np.intp)
    largest_remainders = np.argsort(quotas - shares, kind="stable")
    quotas[largest_remainders[: count - quotas.sum()]] += 1
    return quotas


def rows_at(data: Dataset, positions: Array) -> Dataset:
    """The rows at these positions, without their labels. Nothing is read."""
    mask = mask_of_rows(np.sort(positions), data.shape[0])
    return replace(data, ids=None, target=None, groups=None).select_rows(mask)


def gathering_footprint(data: Dataset, count: int, dtype: DType) -> Footprint:
    filled = 1 if data.density is None or data.view.shift is not None else 2 * data.density
    # The blocks' parts are held through the pass, and copied once more to join them.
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
