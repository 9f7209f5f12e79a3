"""Which of the input's columns each fit of an evaluation kept, and how far the fits agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.lineage import passed_columns
from dimpipe.base.step import Role, Step
from dimpipe.data.dataset import Dataset
from dimpipe.learners.folds import Folds
from dimpipe.selection.variables import Variables
from dimpipe.storage.labels import is_long, sum_bands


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


def shared_rows(folds: Folds | None, repeats: int) -> float:
    """The share of their training rows that two fits have in common, on average."""
    if folds is None or len(folds) * repeats == 1:
        return 1.0
    if is_long(len(folds.part)) and len(folds) > 1:
        sizes = np.ones(folds.parts)  # near enough, and it saves reading them
    else:
        sizes = sum_bands(partial(np.bincount, minlength=folds.parts), folds.part)
    sizes, count = sizes / sizes.sum(), len(folds)
    trained = np.array([sizes[parts].sum() for parts in folds.train])
    total = sum(parts / np.sqrt(size) for parts, size in zip(folds.train, trained, strict=True))
    within = sizes @ total**2 - count
    across = (repeats - 1) * np.sqrt(trained).sum() ** 2  # repeats are drawn independently
    return float(np.clip((within + across) / (count * (count * repeats - 1)), 0, 1))


@dataclass(frozen=True, eq=False)
class Stability:
    """How many of the fits kept each column."""

    names: Array
    counts: Array
    sizes: Array
    """How many columns each fit kept."""
    shared: float
    """The share of their training rows that two fits have in common."""

    @classmethod
    def of(cls, columns: InputColumns, fits: Sequence[Selection], shared: float) -> Self:
        kept = [columns.holding(selection) for selection in fits]
        counts = np.bincount(np.concatenate(kept), minlength=len(columns.names))
        return cls(columns.names, counts, np.array([len(one) for one in kept]), shared)

    @property
    def n_fits(self) -> int:
        return len(self.sizes)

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

    @property
    def on_noise(self) -> float | None:
        """About what the index would be if the fits ranked independent columns of noise.

        A column's statistic is then normal, and correlates between two fits by their share of
        rows. Given the part that they have in common, fits keep the column independently.
        """
        from scipy.special import ndtr, ndtri

        if self.index is None:
            return None
        shares, common = self.sizes / len(self.names), np.linspace(-7, 7, 561)
        density = np.exp(-(common**2) / 2)
        bars, centres = ndtri(shares / 2)[:, None], np.sqrt(self.shared) * common
        spread = np.sqrt(max(1 - self.shared, 1e-12))
        kept = ndtr((bars + centres) / spread) + ndtr((bars - centres) / spread)
        pairs = kept.sum(axis=0) ** 2 - (kept**2).sum(axis=0)
        both = np.average(pairs, weights=density) / (self.n_fits * (self.n_fits - 1))
        share = shares.mean()
        return float((both - share**2) / (share * (1 - share)))

    def findings(self) -> list[str]:
        if (index := self.index) is None:
            return []
        always, ever = np.count_nonzero(self.counts == self.n_fits), np.count_nonzero(self.counts)
        verb = "was" if always == 1 else "were"
        return [
            f"stability {index:z.2f} by Nogueira's index: of the {ever:,} that any of "
            f"{self.n_fits:,} fits kept, {always:,} {verb} kept by all",
            f"a ranking of pure noise would have a stability near {self.on_noise:z.2f}, since two "
            f"fits share {self.shared:.0%} of their rows",
        ]
