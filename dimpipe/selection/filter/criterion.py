"""What every filter criterion offers."""

from dataclasses import dataclass
from typing import ClassVar

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.learners.uses_target import LabelledData, UsesTarget
from dimpipe.selection.search.trials import Criterion


@dataclass(frozen=True, eq=False)
class Evidence(LabelledData):
    """What a filter is measured on."""

    seed: int
    sized: bool
    """Whether the number of columns to keep is given."""

    @property
    def data(self) -> Dataset:
        return self.rows.parts[0]


@dataclass(frozen=True, eq=False)
class Ranking:
    """Each column's score alone."""

    scores: Array
    pvalues: Array | None = None
    order: Array | None = None
    """The columns from the best down, if their scores alone do not decide that."""


class Filter(UsesTarget):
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
