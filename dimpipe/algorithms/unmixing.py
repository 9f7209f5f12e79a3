"""Chooses among random starts for ICA, on a sample if the rows are many, and finishes the best."""

from dataclasses import replace

import numpy as np

from dimpipe.algorithms.picard import Contrast, Unmixing, unmix, unmixing_footprint
from dimpipe.algorithms.sampling import draw_rows, rows_at
from dimpipe.core.dataset import Dataset
from dimpipe.core.keeping import plan_materialized
from dimpipe.core.layout import access
from dimpipe.core.rows import materialized
from dimpipe.core.session import reserving

# By this gradient a start has all but settled which optimum it will reach.
_SETTLED = 1e-3
# Enough rows to tell one optimum from another.
_FEWEST_ROWS, _ROWS_PER_ENTRY = 2**16, 16
# A sample saves little unless the data is this many times larger.
_WORTHWHILE = 4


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
        keeping = plan_materialized(drawn)
        with reserving(white.held_bytes):
            peaks += [keeping.peak, access(keeping.rows, footprint).peak]
    return max(peaks)


def _best_start(
    white: Dataset, contrast: Contrast, starts: int, tol: float, max_iter: int, seed: int
) -> Unmixing:
    rows, label, size = white, "unmixing", white.shape[1]
    if drawn := _sample(white, seed):
        rows, label = materialized(drawn, label="drawing a sample"), "unmixing a sample"
    random = np.random.default_rng(seed)
    rotations = (np.linalg.qr(random.standard_normal((size, size)))[0] for _ in range(starts))
    with reserving(white.held_bytes if drawn else 0):
        outcomes = (unmix(rows, contrast, start, tol, max_iter, label) for start in rotations)
        return max(outcomes, key=lambda outcome: outcome.distance)


def _sample(white: Dataset, seed: int) -> Dataset | None:
    rows, size = white.shape
    count = max(_FEWEST_ROWS, _ROWS_PER_ENTRY * size**2)
    return rows_at(white, draw_rows(rows, count, seed)) if rows >= _WORTHWHILE * count else None
