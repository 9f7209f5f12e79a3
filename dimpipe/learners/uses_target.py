"""The base of learners and filter criteria, which says what kind of target each takes."""

from dataclasses import dataclass, field
from typing import ClassVar

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.errors import JobError
from dimpipe.learners.scoring.metrics import task_of
from dimpipe.learners.target import Target, Task
from dimpipe.params import Choice, mistake_at
from dimpipe.stats.columns import StackedRows


@dataclass(frozen=True, eq=False)
class LabelledData:
    """Rows and their target, if one is used."""

    rows: StackedRows
    target: Target | None
    weights: Array | None = field(default=None, kw_only=True)
    """Those of the rows. Like the target they are lazy if many: `[:]` loads either."""

    def __post_init__(self) -> None:
        if self.weights is None:
            object.__setattr__(self, "weights", self.rows.weights())

    @property
    def dataset(self) -> Dataset:
        """The rows, where they are a single dataset, as in a selection step."""
        [dataset] = self.rows.parts
        return dataset

    @property
    def y(self) -> Array:
        assert self.target is not None
        return self.target.values

    @property
    def n_classes(self) -> int:
        return 0 if self.target is None else self.target.n_classes


class UsesTarget(Choice):
    only: ClassVar[Task] = "auto"
    """The one kind of target that it takes, if there is only one."""
    supervised: ClassVar[bool] = True
    takes_weights: ClassVar[bool] = False
    """Whether it honours the rows' weights, whatever its options."""
    weighted_kinds: ClassVar[str]
    """Those that do, for a refusal."""
    default_max_rows: ClassVar[int | None] = None
    """The default of `max_rows`, if it must hold the rows in memory."""

    @property
    def label(self) -> str:
        return self.name

    def uses_target(self, scoring: str | None) -> bool:
        """`supervised`, but it may import the class of an estimator to find out."""
        return self.supervised

    def honours_weights(self) -> bool:
        return self.takes_weights

    def check_weights(self, name: str) -> None:
        """Refuse the weighted rows of this input, unless it honours their weights."""
        if not self.honours_weights():
            raise JobError(
                f"{name}: {self.label} cannot honour row weights. Remove the weights, or use "
                f"{self.weighted_kinds}."
            )

    def task(self) -> Task:
        return self.only

    def check(self, scoring: str | None, task: Task) -> None:
        """Refuse in the config what cannot go together."""
        wants = {self.label: self.only, f"scoring: {scoring}": task_of(scoring), "task": task}
        wants = {who: wanted for who, wanted in wants.items() if wanted != "auto"}
        if len(set(wants.values())) > 1:
            clash = ", but ".join(f'"{who}" is for {wanted}' for who, wanted in wants.items())
            raise mistake_at(("scoring" if scoring else "task",), f"{clash}. Change one of them.")

    def wanted_task(self, scoring: str | None, task: Task) -> Task:
        """The kind of target that the options ask for, or auto."""
        wanted = (one for one in (task, task_of(scoring), self.task()) if one != "auto")
        return next(wanted, "auto")

    def target(
        self, data: Dataset, scoring: str | None, task: Task, sample: Dataset | None = None
    ) -> Target | None:
        if not self.uses_target(scoring):
            return None
        return Target.of_sample(data, sample or data, self.label, self.wanted_task(scoring, task))
