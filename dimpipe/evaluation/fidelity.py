"""With nothing to predict: how well reduced rows stand for held-out rows."""

from collections.abc import Sequence

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Step
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import Footprint
from dimpipe.engine.nested import in_this_thread
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError
from dimpipe.manifold.trustworthiness import trustworthiness
from dimpipe.stats.sampling import draw_rows, gather_rows, rows_at

TRUSTWORTHINESS, RECONSTRUCTION = "trustworthiness", "reconstruction_error"
SCORINGS = (TRUSTWORTHINESS, f"neg_{RECONSTRUCTION}")

Measures = dict[str, float]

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
    before: Dataset,
    after: Dataset,
    steps: Sequence[Step],
    sizes: list[int],
    count: int,
    seed: int,
    standardized: bool,
) -> tuple[list[Measures], Measures]:
    """The measures at each size of the last of the steps that turn `before` into `after`; and
    those of keeping no column. With `standardized`, `before` is judged in standard deviations.
    """
    positions = draw_rows(before.shape[0], count, seed)
    gaps = any(step.takes_missing for step in steps)
    rows = _gathered(before.allowing_missing() if gaps else before, positions)
    if gaps:
        _fill_gaps(rows)
    spreads = (rows - rows[0]).std(axis=0, ddof=1)
    # A column that is constant in these rows has no unit to judge it in.
    units = np.where(spreads > 0, spreads, np.inf) if standardized else np.ones(len(spreads))
    rows /= units
    with reserving(rows.nbytes):
        shared = rows, units, _gathered(after, positions), list(steps)
    chance = {
        TRUSTWORTHINESS: chance_trustworthiness(len(rows)),
        RECONSTRUCTION: float(((spreads / units) ** 2).sum()),
    }
    return map_tasks(_measures, shared, sizes, label="judging held-out rows"), chance


def _gathered(data: Dataset, positions: Array) -> Array:
    every = np.arange(len(positions))
    rows = gather_rows(rows_at(data, positions), every, FLOAT64, label="drawing held-out rows")
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def _fill_gaps(rows: Array) -> None:
    """With the columns' means, whichever way each candidate fills them."""
    missing = np.isnan(rows)
    means = np.nansum(rows, axis=0) / np.maximum(len(rows) - missing.sum(axis=0), 1)
    np.copyto(rows, means, where=missing)


def _measures(shared: tuple[Array, Array, Array, list[Step]], size: int) -> Measures:
    rows, units, reduced, steps = shared
    if size:
        reduced = reduced[:, steps[-1].leading_columns(size)]
        steps = [*steps[:-1], steps[-1].truncated(size)]
    measures = {TRUSTWORTHINESS: float(trustworthiness(rows, reduced))}
    if can_reconstruct(steps := to_invert(steps)):
        with in_this_thread():
            residual = Pipeline(steps).inverse_transform(reduced) / units - rows
        measures[RECONSTRUCTION] = float(np.vdot(residual, residual)) / len(rows)
    return measures


def chance_trustworthiness(rows: int, neighbours: int = 5) -> float:
    """What an embedding with no information scores: each neighbour's rank is uniform."""
    count = min(neighbours, (rows - 1) // 2)
    excess = (rows - 1 - count) * (rows - count) / (2 * (rows - 1))
    return 1 - 2 * excess / (2 * rows - 3 * count - 1)


def to_invert(steps: Sequence[Step]) -> list[Step]:
    """Filling gaps changes no value that was there, so there is nothing of it to undo."""
    return [step for step in steps if not step.takes_missing]


def can_reconstruct(steps: Sequence[Step]) -> bool:
    return all(step.invertible for step in steps)
