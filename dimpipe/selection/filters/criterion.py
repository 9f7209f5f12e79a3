"""What every filter criterion offers."""

from dataclasses import dataclass
from typing import ClassVar

from dimpipe.algorithms.table import Rows
from dimpipe.core.dataset import Dataset
from dimpipe.core.layout import Access
from dimpipe.declare import Choice
from dimpipe.learners.target import Target, Task
from dimpipe.numerics.arrays import Array
from dimpipe.selection.trials import Criterion


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a filter is measured on."""

    data: Dataset
    target: Target | None
    seed: int

    @property
    def rows(self) -> Rows:
        return Rows((self.data,))

    @property
    def y(self) -> Array:
        assert self.target is not None
        return self.target.values

    @property
    def n_classes(self) -> int:
        return 0 if self.target is None else self.target.n_classes


@dataclass(frozen=True, eq=False)
class Ranking:
    """Each column's score alone."""

    scores: Array
    pvalues: Array | None = None


class Filter(Choice):
    only: ClassVar[Task] = "auto"
    """The one kind of target that it takes, if there is only one."""
    supervised: ClassVar[bool] = True
    ranks: ClassVar[bool] = True
    """Whether a column's score alone means something."""
    joint: ClassVar[bool] = False
    """Whether it scores a subset as a whole."""
    peaks: ClassVar[bool] = False
    """Whether a subset's score stops rising as it grows, so that there is a best size."""
    tests: ClassVar[bool] = False
    """Whether it gives p-values."""
    sign: ClassVar[int] = 1
    """-1 if a lower value is better. `ranking` and `criterion` give the value times this."""
    usual_rows: ClassVar[int | None] = None
    """The size of its sample, if it has to draw one."""
    passes: ClassVar[int] = 1

    def bins(self, evidence: Evidence) -> bool:
        """Whether it cuts the columns into bins."""
        return False

    def plan(self, evidence: Evidence, size: int) -> Access:
        """For subsets of this size; 1 for a ranking."""
        raise NotImplementedError

    def ranking(self, evidence: Evidence) -> Ranking:
        raise NotImplementedError

    def criterion(self, evidence: Evidence) -> Criterion:
        raise NotImplementedError
