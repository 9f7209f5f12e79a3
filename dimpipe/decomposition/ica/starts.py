"""Chooses among random starts for ICA, on a sample if the rows are many, and finishes the best."""

from dataclasses import replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import FLOAT32
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.decomposition.ica.picard import Contrast, Unmixing, unmix, unmixing_footprint
from dimpipe.engine.access import access
from dimpipe.engine.executor import blas_threads
from dimpipe.engine.persist import persist, plan_persist
from dimpipe.engine.session import holding
from dimpipe.stats.sampling import draw_rows, rows_at

# Once its gradient is this small, a start has all but settled which optimum it will reach.
_SETTLED = 1e-3
# Starts are tried on this share of the rows: at least enough to tell one optimum from another, and
# at most enough to do it well. Each limit is a count, or so many for each entry of the rotation.
_SHARE = 1 / 8
_FEWEST_ROWS, _FEWEST_PER_ENTRY = 2**13, 4
_MOST_ROWS, _MOST_PER_ENTRY = 2**16, 16
# A sample saves little unless the data is this many times larger.
_WORTHWHILE = 2
# From this many values, starts are tried in float32, which is ample for `_SETTLED`.
_FLOAT32_VALUES = 2**19
# Two starts have reached one optimum if each source of one has this correlation with the other's.
_SAME_SOURCE = 0.99


# The products are thin: BLAS's threads would gain little, and then spin through the next pass.
@blas_threads(1)
def best_unmixing(
    white: Dataset, contrast: Contrast, starts: int, tol: float, max_iter: int, seed: int
) -> Unmixing:
    """Run each start until it has settled, and then the best one until it meets `tol`."""
    with holding(white):
        best = _best_start(white, contrast, starts, max(tol, _SETTLED), max_iter, seed)
    found = unmix(white, contrast, best.rotation, tol, max_iter - best.iterations, "unmixing")
    return replace(found, iterations=best.iterations + found.iterations)


def unmixing_peak(white: Dataset) -> int:
    """The projected size of the process during `best_unmixing`."""
    footprint = unmixing_footprint(white)
    peaks = [access(white, footprint).peak]
    if (drawn := _sample(white, seed=0)) is not white:
        with holding(white):
            sample = plan_persist(drawn)
            peaks += [sample.peak, access(sample.rows, footprint).peak]
    return max(peaks)


def _best_start(
    white: Dataset, contrast: Contrast, starts: int, tol: float, max_iter: int, seed: int
) -> Unmixing:
    """The least Gaussian outcome of random starts, which end once most of them have reached it."""
    rows, label = _sample(white, seed), "unmixing"
    if rows is not white:
        rows, label = persist(rows, label="drawing a sample"), "unmixing a sample"
    random, size = np.random.default_rng(seed), white.shape[1]
    outcomes: list[Unmixing] = []
    for _ in range(starts):
        rotation, _ = np.linalg.qr(random.standard_normal((size, size)))
        outcomes.append(unmix(rows, contrast, rotation, tol, max_iter, label))
        best = max(outcomes, key=lambda outcome: outcome.non_gaussianity)
        if 2 * sum(_agree(best, outcome) for outcome in outcomes) > starts:
            break
    return best


def _agree(one: Unmixing, other: Unmixing) -> bool:
    return bool((np.abs(one.rotation @ other.rotation.T).max(axis=1) > _SAME_SOURCE).all())


def _sample(white: Dataset, seed: int) -> Dataset:
    """The rows on which to try starts: `white` itself if it is small."""
    rows, size = white.shape
    fewest = max(_FEWEST_ROWS, _FEWEST_PER_ENTRY * size**2)
    most = max(_MOST_ROWS, _MOST_PER_ENTRY * size**2)
    count = min(max(int(_SHARE * rows), fewest), most)
    sample = rows_at(white, draw_rows(rows, count, seed)) if rows >= _WORTHWHILE * count else white
    if white.dtype != FLOAT32 and sample.shape[0] * size >= _FLOAT32_VALUES:
        return sample.mapped(RowMap(partial(Block.dense, dtype=FLOAT32), size, FLOAT32))
    return sample
