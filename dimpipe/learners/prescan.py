"""What is settled on all the input, before any step is fitted or any fold is drawn."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import highest
from dimpipe.learners.folds import linked_units
from dimpipe.learners.target import Task, is_ambiguous
from dimpipe.learners.target_kind import means_jump, plan_means_jump
from dimpipe.stats.duplicates import (
    differ_in_few_columns,
    find_duplicates,
    has_quick_check,
    plan_duplicates,
)
from dimpipe.storage.labels import is_long
from dimpipe.storage.masks import thinned


@dataclass(frozen=True)
class Prescan:
    """A look at the input for copied rows and for the kind of target, if steps need to know.

    The findings are stored on the dataset, so that all steps and folds agree.
    """

    tasks: frozenset[Task] = frozenset()
    """The kinds of target that they ask for."""
    shuffles: bool = False
    """Whether any draws folds at random, and so has to keep identical rows together."""

    def __or__(self, other: Self) -> Self:
        return type(self)(self.tasks | other.tasks, self.shuffles or other.shuffles)

    def reads_task(self, data: Dataset) -> bool:
        """Whether only the features can say if the target is classes or numbers."""
        return self._task_is_open(data) and self._named_task() is None

    def plan(self, data: Dataset) -> StepPlan | None:
        """None if nothing needs reading. Its output assumes no copies, and a numeric target."""
        reads_task, seeks = self.reads_task(data), self._seeks_duplicates(data)
        if not (reads_task or seeks):
            return None
        output = replace(data, duplicates_known=True)
        ways, aims, more = [], [], ""
        if seeks:
            ways.append(plan_duplicates(data))
            aims.append("for identical rows")
            if has_quick_check(data):
                more = "or one if a few columns do not tell all rows apart"
        if reads_task:
            ways.append(plan_means_jump(data))
            aims.append("for whether the target is classes or numbers")
            output = replace(output, task="regression")
        return StepPlan(", and ".join(aims), len(ways) - bool(more), highest(ways), output, more)

    def with_named_task(self, data: Dataset) -> Dataset:
        """The same dataset, with the task that one of the steps names, if any does."""
        if (task := self._named_task()) and self._task_is_open(data):
            return replace(data, task=task)
        return data

    def with_quick_answers(self, data: Dataset) -> Dataset:
        """The dataset with whatever can be found out without a pass."""
        data = self.with_named_task(data)
        if self._seeks_duplicates(data) and differ_in_few_columns(data):
            return replace(data, duplicates_known=True)
        return data

    def run(self, data: Dataset) -> Dataset:
        data = self.with_quick_answers(data)
        if self._seeks_duplicates(data):
            data = replace(data, duplicates=find_duplicates(data), duplicates_known=True)
        if self.reads_task(data):
            rows = data.select_rows(thinned(data.shape[0])) if is_long(data.shape[0]) else data
            assert rows.target is not None
            jump = means_jump(rows, rows.target, linked_units(rows.groups, rows.duplicates))
            data = replace(data, task="classification" if jump else "regression")
        return data

    def _named_task(self) -> Literal["classification", "regression"] | None:
        named = [task for task in self.tasks if task != "auto"]
        return named[0] if len(named) == 1 else None

    def _task_is_open(self, data: Dataset) -> bool:
        return "auto" in self.tasks and data.task is None and is_ambiguous(data.target)

    def _seeks_duplicates(self, data: Dataset) -> bool:
        # Copies would also make the means of every value look like those of a class.
        return not data.duplicates_known and (self.shuffles or self.reads_task(data))
