"""Which of the input's columns each fit of an evaluation kept, and how far the fits agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.lineage import passed_columns
from dimpipe.base.step import Role, Step
from dimpipe.data.dataset import Dataset
from dimpipe.selection.variables import Variables


@dataclass(frozen=True, eq=False)
class Selection:
    """The first `count` of the input's features in `order`, which the sizes of a sweep share."""

    order: Array
    count: int


def selections(fitted: Sequence[Step], widths: Sequence[int]) -> Sequence[Selection | None]:
    """What the steps keep at each width of their output. None if they select no input column."""
    unreduced = list(takewhile(lambda step: step.role is not Role.REDUCES, fitted))
    if not any(step.role is Role.SELECTS for step in unreduced):
        return [None] * len(widths)
    kept = passed_columns(unreduced).astype(np.int32)
    if len(unreduced) < len(fitted) or min(widths) == len(kept):
        return [Selection(kept, len(kept))] * len(widths)
    order = kept[fitted[-1].column_order()]
    return [Selection(order, width) for width in widths]


@dataclass(frozen=True, eq=False)
class InputColumns:
    """The columns of the input's table, of which a category is one."""

    variables: Variables
    names: Array
    """Their numbers, if they have no names."""

    @classmethod
    def of(cls, data: Dataset) -> Self:
        if (names := data.variable_names()) is None:
            names = np.arange(data.shape[1]) if data.grid is None else data.grid.flat_indices
        return cls(Variables.of(data), names)

    def holding(self, selection: Selection) -> Array:
        """The columns to which these features belong."""
        features = selection.order[: selection.count]
        return np.unique(np.searchsorted(self.variables.starts, features, "right") - 1)


@dataclass(frozen=True, eq=False)
class Stability:
    """How many of the fits kept each column."""

    names: Array
    counts: Array
    n_fits: int

    @classmethod
    def of(cls, columns: InputColumns, fits: Sequence[Selection]) -> Self:
        kept = np.concatenate([columns.holding(selection) for selection in fits])
        return cls(columns.names, np.bincount(kept, minlength=len(columns.names)), len(fits))

    @property
    def frequencies(self) -> Array:
        return self.counts / self.n_fits

    @property
    def index(self) -> float | None:
        """Nogueira's: one less the variance of a column's being kept, over that of random subsets.

        None for one fit, or if every fit kept every column.
        """
        frequencies = self.frequencies
        share = frequencies.mean()
        if self.n_fits < 2 or share == 1:
            return None
        variance = (frequencies * (1 - frequencies)).mean() * self.n_fits / (self.n_fits - 1)
        return float(1 - variance / (share * (1 - share)))

    def findings(self) -> list[str]:
        if (index := self.index) is None:
            return []
        always, ever = np.count_nonzero(self.counts == self.n_fits), np.count_nonzero(self.counts)
        return [
            f"stability {index:z.2f} by Nogueira's index: of the {ever:,} that any of "
            f"{self.n_fits:,} fits kept, {always:,} were kept by all"
        ]
