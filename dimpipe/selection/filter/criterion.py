"""`Filter`, the base class of the criteria of `select_filter`."""

from dataclasses import dataclass
from typing import ClassVar, Self

from dimpipe.arrays.core import Array
from dimpipe.engine.access import Access
from dimpipe.learners.uses_target import LabelledData, UsesTarget
from dimpipe.selection.filter.markers import Markers
from dimpipe.selection.search.trials import Criterion
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import StackedRows


@dataclass(frozen=True, eq=False)
class Ranking:
    """Each column's score alone. A category is one column."""

    scores: Array
    pvalues: Array | None = None
    order: Array | None = None
    """The columns from the best down, if that is not simply the order of their scores."""
    markers: Markers | None = None


@dataclass(frozen=True, eq=False)
class CodedData(LabelledData):
    """Rows in which each category is one column, with a number for each of its levels."""

    is_category: Array

    @classmethod
    def of(cls, labelled: LabelledData, codes: Array | None = None) -> Self:
        """See `Variables.coded`."""
        variables = Variables.of(labelled.dataset)
        rows = StackedRows((variables.coded(labelled.dataset, codes),))
        return cls(rows, labelled.target, variables.is_category, weights=labelled.weights)


class Filter(UsesTarget):
    """A criterion. Below, `auto_size` means that its score is to decide how many columns stay."""

    weighted_kinds = "f_test, chi2, correlation, cosine, variance, or a distance between classes"
    scores_columns: ClassVar[bool] = True
    """Whether it has `rank`."""
    scores_subsets: ClassVar[bool] = False
    """Whether it has `subset_scorer`."""
    has_best_size: ClassVar[bool] = False
    """Whether a subset's score stops rising as the subset grows."""
    has_pvalues: ClassVar[bool] = False
    has_markers: ClassVar[bool] = False
    takes_gaps: ClassVar[bool] = True
    sign: ClassVar[int] = 1
    """-1 if a lower value is better. `rank` and `subset_scorer` give the value times this."""
    passes: ClassVar[int] = 1

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        """The ranking from which so many columns will be kept."""
        raise NotImplementedError

    def nests(self) -> bool:
        """Whether its ranking is the same for every size."""
        return True

    def planned_passes(self, labelled: LabelledData) -> int:
        return self.passes

    def subset_scorer(self, labelled: LabelledData, seed: int, auto_size: bool) -> Criterion:
        raise NotImplementedError

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        """Plan its most demanding pass, for subsets of this size. A size of 1 means `rank`."""
        raise NotImplementedError

    def held_bytes(self, labelled: LabelledData) -> int:
        """What it keeps in memory from one pass to the next."""
        return 0

    def uses_numba(self, labelled: LabelledData, auto_size: bool) -> bool:
        return True

    def needs_numbers(self, labelled: LabelledData) -> bool:
        """Whether it must be given `CodedData`, and not a category's indicators."""
        return False

    def uses_bins(self, labelled: LabelledData) -> bool:
        return False
