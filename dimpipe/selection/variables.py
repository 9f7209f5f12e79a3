"""What selection chooses among: a table's columns, of which a category has several features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.data.schema import default_names
from dimpipe.stats.columns import Subset, unscaled


@dataclass(frozen=True, eq=False)
class Variables:
    """Runs of neighbouring features: one for a number, and one for each level of a category.

    Searches, scores and sizes count variables. Only the learners see features.
    """

    starts: Array
    """Each variable's first feature, and then the number of features."""

    @classmethod
    def of(cls, data: Dataset) -> Self:
        if data.schema is None or not data.schema.is_indicator.any():
            return cls(np.arange(data.shape[1] + 1))
        return cls.numbered(data.schema.variables())

    @classmethod
    def numbered(cls, numbers: Array) -> Self:
        """From the number of each feature's variable."""
        return cls(np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def categorical(self) -> bool:
        """Whether any is a category."""
        return bool(self.starts[-1] > len(self))

    @cached_property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    @property
    def is_category(self) -> Array:
        return self.sizes > 1

    @property
    def first(self) -> Array:
        return self.starts[:-1]

    def categories(self) -> Iterator[tuple[int, slice]]:
        """Each category's number, and its indicators."""
        for variable in np.flatnonzero(self.is_category).tolist():
            yield variable, slice(*self.starts[variable : variable + 2].tolist())

    def features(self, chosen: Array | Subset) -> Array:
        """The features of these variables, in the same order."""
        chosen = np.asarray(chosen, np.intp)
        if not self.categorical:
            return chosen
        sizes = self.sizes[chosen]
        return np.repeat(self.starts[chosen + 1] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())

    def subsets(self, subsets: Sequence[Subset]) -> Sequence[Subset]:
        """Subsets of variables as subsets of features."""
        if not self.categorical:
            return subsets
        return [tuple(self.features(subset).tolist()) for subset in subsets]

    def most_features(self, size: int) -> int:
        """The most features that so many variables can have."""
        return int(np.sort(self.sizes)[-size:].sum())

    def sum(self, values: Array) -> Array:
        """Along the last axis, each variable's total over its features."""
        return np.add.reduceat(values, self.first, axis=-1) if self.categorical else values

    def repeat(self, values: Array) -> Array:
        """Along the last axis, each variable's value for each of its features."""
        return np.repeat(values, self.sizes, axis=-1) if self.categorical else values

    def coded(self, data: Dataset, codes: Array | None = None) -> Dataset:
        """A column for each variable, in which a category holds the code of each row's level.

        `codes` has one for each feature. By default, levels are numbered from 0.
        """
        if not self.categorical:
            return data
        if codes is None:
            codes = np.arange(data.shape[1]) - self.repeat(self.first)
        row_map = RowMap(partial(_coded, self, codes), len(self), FLOAT64, None, 16 * data.shape[1])
        shift, scale = (
            None if edit is None else np.where(self.is_category, neutral, edit[self.first])
            for edit, neutral in ((data.view.shift, 0), (data.view.scale, 1))
        )
        coded = unscaled(data).mapped(row_map, variable_names(data)).rescaled(shift, scale)
        return coded.allowing_missing() if data.view.allow_missing else coded


def variable_names(data: Dataset, chosen: Array | slice = slice(None)) -> Array:
    if (names := data.variable_names()) is None:
        return default_names(np.arange(data.shape[1])[chosen])
    return names[chosen].astype(object)


def _coded(variables: Variables, codes: Array, block: Block) -> Array:
    values = block.dense(FLOAT64)
    coded = values.take(variables.first, axis=1)
    for variable, indicators in variables.categories():
        # The largest, and not the one that is 1: steps such as `log1p` change the values.
        coded[:, variable] = codes[indicators][values[:, indicators].argmax(axis=1)]
    return coded
