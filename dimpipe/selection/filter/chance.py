"""The consistency of a table of counts by chance: on average, if its labels were shuffled."""

from functools import lru_cache

import numpy as np

from dimpipe.arrays.core import Array

# Shuffles for each size of cell, and the factor from one size to the next.
_SHUFFLES = 512
_GROWTH = 1.4


def consistency_by_chance(counts: Array) -> Array:
    """The sum, over cells, of the largest share of any class that the cell holds.

    From counts of labels x columns x bins. The shuffles are fixed, so the result is repeatable.
    """
    labels, cells = counts[:, 0].sum(axis=1), counts.sum(axis=0)
    sizes, excess = _largest_shares(tuple(labels[labels > 0].tolist()))
    rows = labels.sum()
    # Over the spread of a share, the excess changes slowly enough to be interpolated.
    slow = np.interp(np.log(np.maximum(cells, 1)), np.log(sizes), excess)
    return 1 + (slow * np.sqrt(cells * (rows - cells))).sum(axis=1)


@lru_cache(maxsize=8)
def _largest_shares(labels: tuple[int, ...]) -> tuple[Array, Array]:
    """Sizes of cell, and by how much the largest share exceeds the mean, over its spread."""
    counts, random = np.array(labels), np.random.default_rng(0)
    rows = counts.sum()
    steps = np.rint(_GROWTH ** np.arange(np.log(rows / 2) / np.log(_GROWTH) + 1))
    steps = np.minimum(steps, rows // 2).astype(np.int64)
    sizes = np.unique([steps, rows - steps])
    excess = np.empty(len(sizes))
    for at, size in enumerate(sizes):
        shares = random.multivariate_hypergeometric(counts, size, _SHUFFLES) / counts
        largest, total = shares.max(axis=1), shares.sum(axis=1)
        # The total's mean is known, which takes most of the draw's error out of a small cell's.
        slope = np.cov(largest, total, ddof=0)[0, 1] / total.var() if np.ptp(total) > 1e-12 else 0
        mean = largest.mean() - slope * (total.mean() - len(counts) * size / rows)
        excess[at] = len(counts) / rows if size == 1 else mean
    return sizes, (excess - sizes / rows) / np.sqrt(sizes * (rows - sizes))
