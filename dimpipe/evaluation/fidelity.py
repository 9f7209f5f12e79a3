"""With nothing to predict: how well reduced rows stand for held-out rows."""

from collections.abc import Sequence

import numpy as np

from dimpipe.algorithms.sampling import draw_rows, gather_rows, rows_at
from dimpipe.core.budget import Footprint
from dimpipe.core.dataset import Dataset
from dimpipe.core.engine import capacity
from dimpipe.core.layout import Access, access
from dimpipe.core.passes import map_tasks
from dimpipe.core.pipeline import Pipeline
from dimpipe.core.session import reserving
from dimpipe.core.step import Step
from dimpipe.errors import DataError
from dimpipe.evaluation.local import in_this_thread
from dimpipe.numerics.arrays import FLOAT64, Array
from dimpipe.numerics.trustworthiness import trustworthiness

TRUSTWORTHINESS, RECONSTRUCTION = "trustworthiness", "reconstruction_error"
SCORINGS = (TRUSTWORTHINESS, f"neg_{RECONSTRUCTION}")

# Trustworthiness compares every pair of rows, which are held dense: very wide data gets fewer.
_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 2000, 100, 4_000_000
_FEWEST_HELD_OUT = 3
# A task centres the rows, or rebuilds them and subtracts; and it holds bands of distances.
_COPIES_IN_A_TASK, _BAND_BYTES = 4, 4096


def judged_rows(held_out: Dataset, most: int | None) -> int:
    rows, width = held_out.shape
    if min(rows, most or rows) < _FEWEST_HELD_OUT:
        raise DataError(
            f"{held_out.name}: trustworthiness needs {_FEWEST_HELD_OUT} held-out rows, but has "
            f'{min(rows, most or rows)}. Lower "cv", or raise "test" or "max_rows".'
        )
    return min(rows, most or int(np.clip(_MOST_CELLS // width, _FEWEST_ROWS, _MOST_ROWS)))


def plan_fidelity(held_out: Dataset, reduced: Dataset, count: int) -> Access:
    size = 8 * count * (held_out.shape[1] + reduced.shape[1])
    working = capacity().threads * (_COPIES_IN_A_TASK * size + _BAND_BYTES * count)
    return access(reduced, Footprint(cell=16, held=2 * size, finish=working))


def fidelity(
    before: Dataset, after: Dataset, steps: Sequence[Step], sizes: list[int], count: int, seed: int
) -> list[dict[str, float]]:
    """The measures at each size of the last of the steps that turn `before` into `after`."""
    positions = draw_rows(before.shape[0], count, seed)
    rows = _gathered(before, positions)
    with reserving(rows.nbytes):
        shared = rows, _gathered(after, positions), list(steps)
    return map_tasks(_measures, shared, sizes, label="judging held-out rows")


def _gathered(data: Dataset, positions: Array) -> Array:
    every = np.arange(len(positions))
    rows = gather_rows(rows_at(data, positions), every, FLOAT64, label="drawing held-out rows")
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def _measures(shared: tuple[Array, Array, list[Step]], size: int) -> dict[str, float]:
    rows, reduced, steps = shared
    if size:
        reduced = reduced[:, steps[-1].leading_columns(size)]
        steps = [*steps[:-1], steps[-1].truncated(size)]
    measures = {TRUSTWORTHINESS: float(trustworthiness(rows, reduced))}
    if can_reconstruct(steps):
        with in_this_thread():
            residual = Pipeline(steps).inverse_transform(reduced) - rows
        measures[RECONSTRUCTION] = float(np.vdot(residual, residual)) / len(rows)
    return measures


def can_reconstruct(steps: Sequence[Step]) -> bool:
    return all(hasattr(step, "inverse_transform") for step in steps)
