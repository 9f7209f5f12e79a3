"""The base of scorers that hold columns in memory and work as tasks over subsets and folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.access import Access
from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks
from dimpipe.learners.problem import (
    FitError,
    LearningProblem,
    Scores,
    SubsetFamily,
    subset_families,
)
from dimpipe.stats.columns import (
    ColumnLoader,
    LoadedColumns,
    SparseColumnLoader,
    Subset,
    holding_footprint,
)


@dataclass(frozen=True, eq=False)
class SplitValues:
    """One split's values of a family's columns, as columns x rows, with targets and weights."""

    train: Matrix
    test: Matrix
    y_train: Array | None
    y_test: Array | None
    train_weights: Array | None
    test_weights: Array | None


Work = Callable[[LearningProblem, SplitValues, SubsetFamily], Scores]


class InMemory:
    method: str
    more_passes = "more if the columns do not all fit in memory"
    spare_columns = 32
    """How many columns a task may copy besides those of one subset."""

    tasks_per_thread: ClassVar[int] = 8
    """Enough for threads to finish together, and few enough for a task to share much work."""

    def __init__(self, problem: LearningProblem, work: Work, *, sparse: bool = False) -> None:
        """With `sparse`, a split's values are CSR."""
        self.problem, self.work, self.sparse = problem, work, sparse
        self.tables = (SparseColumnLoader if sparse else ColumnLoader)(
            problem.rows, self._working_bytes
        )

    def task_bytes(self, size: int) -> int:
        """The memory that a task needs besides its `SplitValues`."""
        raise NotImplementedError

    def shared_bytes(self, size: int) -> int:
        """The memory that all the tasks of a process share, such as Numba's."""
        return 0

    def _working_bytes(self, size: int) -> int:
        height, width = self.problem.rows.shape
        split = 8 * height * (min(size + self.spare_columns, width) + 4)
        if self.sparse:
            split = holding_footprint(self.problem.rows).held
        return capacity().threads * (split + self.task_bytes(size)) + self.shared_bytes(size)

    def plan(self, size: int) -> Access:
        return self.tables.plan(size)

    def plan_once(self, sizes: Sequence[int]) -> tuple[Access, int]:
        return self.tables.plan(max(sizes), alone=len(sizes) == 1), len(self.problem.rows.parts)

    def score(self, subsets: Sequence[Subset]) -> Scores:
        splits, slots = len(self.problem.folds), capacity().workers * capacity().threads
        scores = self.problem.blank_scores(len(subsets))
        for table, run in self.tables.holding(subsets):
            some = subsets[run.start : run.stop]
            most = -(-len(some) * splits // (self.tasks_per_thread * slots))
            items = [
                (family, split)
                for family in subset_families(some, most, self.spare_columns)
                for split in range(splits)
            ]
            shared = self.work, self.problem.without_rows(), table
            outcomes = map_tasks(_task, shared, items, label=f"scoring {len(some):,} subsets")
            del shared, table  # frees these columns before the next are loaded
            for (family, split), outcome in zip(items, outcomes, strict=True):
                scores.put((run.start + np.array(family.places), split), outcome)
        return scores


def _task(
    shared: tuple[Work, LearningProblem, LoadedColumns], item: tuple[SubsetFamily, int]
) -> Scores:
    (work, problem, table), (family, split) = shared, item
    sides: list[Any] = []
    for mask in (problem.folds.training(split), problem.folds.testing(split)):
        rows = np.flatnonzero(mask)
        values = _values(table.values, table.places(family.columns), rows)
        sides.append((values, *problem.labels_at(rows)))
    (train, y_train, train_weights), (test, y_test, test_weights) = sides
    both = SplitValues(train, test, y_train, y_test, train_weights, test_weights)
    try:
        with np.errstate(over="ignore"):  # a saturated probability is no fault
            return work(problem, both, family)
    except FitError as error:
        raise problem.failure(family.subset(error.member), error.reason) from None


def _values(table: Matrix, places: Array, rows: Array) -> Matrix:
    if not isinstance(table, np.ndarray):
        return table[places][:, rows]
    values = np.empty((len(places), len(rows)))
    for out, place in zip(values, places, strict=True):
        table[place].take(rows, out=out, mode="clip")
    return values
