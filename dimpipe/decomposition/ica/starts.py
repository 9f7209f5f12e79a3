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
from dimpipe.engine.persist import persist, plan_persist
from dimpipe.engine.session import reserving
from dimpipe.stats.sampling import draw_rows, rows_at

# By this gradient a start has all but settled which optimum it will reach.
_SETTLED = 1e-3
# Starts are tried on this share of the rows, but on no fewer rows than tell one optimum from
# another, and no more than tell it well. Both are a count, or so many for each rotation entry.
_SHARE = 1 / 8
_FEWEST_ROWS, _FEWEST_PER_ENTRY = 2**13, 4
_MOST_ROWS, _MOST_PER_ENTRY = 2**16, 16
# A sample saves little unless the data is this many times larger.
_WORTHWHILE = 2
# From this many values, starts are tried in float32, which is ample for `_SETTLED`.
_FLOAT32_VALUES = 2**19
# Two starts have reached one optimum if each source has a twin with this correlation.
_SAME_SOURCE = 0.99


def best_unmixing(
    white: Dataset, contrast: Contrast, starts: int, tol: float, max_iter: int, seed: int
) -> Unmixing:
    best = _best_start(white, contrast, starts, max(tol, _SETTLED), max_iter, seed)
    found = unmix(white, contrast, best.rotation, tol, max_iter - best.iterations, "unmixing")
    return replace(found, iterations=best.iterations + found.iterations)


def unmixing_peak(white: Dataset) -> int:
    footprint = unmixing_footprint(white)
    peaks = [access(white, footprint).peak]
    if drawn := _sample(white, seed=0):
        keeping = plan_persist(drawn)
        with reserving(white.held_bytes):
            peaks += [keeping.peak, access(keeping.rows, footprint).peak]
    return max(peaks)


def _best_start(
    white: Dataset, contrast: Contrast, starts: int, tol: float, max_iter: int, seed: int
) -> Unmixing:
    rows, label, size = white, "unmixing", white.shape[1]
    if drawn := _sample(white, seed):
        rows, label = persist(drawn, label="drawing a sample"), "unmixing a sample"
    random = np.random.default_rng(seed)
    rotations = (np.linalg.qr(random.standard_normal((size, size)))[0] for _ in range(starts))
    outcomes: list[Unmixing] = []
    with reserving(white.held_bytes if drawn else 0):
        for start in rotations:
            outcomes.append(unmix(rows, contrast, start, tol, max_iter, label))
            best = max(outcomes, key=lambda outcome: outcome.distance)
            if 2 * sum(_agree(best, outcome) for outcome in outcomes) > starts:
                break
    return best


def _agree(one: Unmixing, other: Unmixing) -> bool:
    return bool((np.abs(one.rotation @ other.rotation.T).max(axis=1) > _SAME_SOURCE).all())


def _sample(white: Dataset, seed: int) -> Dataset | None:
    """The rows on which to try starts, unless they are `white` itself."""
    (rows, size), drawn = white.shape, None
    fewest = max(_FEWEST_ROWS, _FEWEST_PER_ENTRY * size**2)
    count = min(max(int(_SHARE * rows), fewest), max(_MOST_ROWS, _MOST_PER_ENTRY * size**2))
    if rows >= _WORTHWHILE * count:
        drawn = rows_at(white, draw_rows(rows, count, seed))
    if white.dtype != FLOAT32 and (drawn or white).shape[0] * size >= _FLOAT32_VALUES:
        drawn = (drawn or white).mapped(RowMap(partial(Block.dense, dtype=FLOAT32), size, FLOAT32))
    return drawn
