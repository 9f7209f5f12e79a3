"""What the features of a table were in its file: typed columns, and categories' indicators."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.registry import unique_names

OTHER, MISSING = "(other)", "(missing)"


@dataclass(frozen=True)
class Category:
    """A categorical column, and the indicators that stand for it."""

    name: str
    levels: tuple[str, ...]
    """Those that have an indicator each."""
    pooled: tuple[str, ...] = ()
    """Rare ones, which share the next."""
    has_gaps: bool = False
    """Whether a last indicator marks the rows that have no level."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `asdict`, through JSON."""
        return cls(saved["name"], tuple(saved["levels"]), tuple(saved["pooled"]), saved["has_gaps"])

    @property
    def indicators(self) -> list[str]:
        """The indicators' names, such as "room_type=Private room"."""
        levels = [*self.levels, *[OTHER] * bool(self.pooled), *[MISSING] * self.has_gaps]
        return unique_names([f"{self.name}={level}" for level in levels])


@dataclass(frozen=True, eq=False)
class Schema:
    """For each feature, its type in the file, and the category of which it is an indicator."""

    types: Array
    """NumPy's names, such as "int32" or "bool"; "" if the matrix's own type says it all."""
    category_of: Array
    """Positions in `categories`, or -1 for a column of numbers."""
    categories: tuple[Category, ...] = ()

    @classmethod
    def of_types(cls, types: list[str]) -> Self:
        return cls(np.array(types, object), np.full(len(types), -1))

    @property
    def is_indicator(self) -> Array:
        return self.category_of >= 0

    @property
    def used_categories(self) -> tuple[Category, ...]:
        return tuple(self.categories[at] for at in np.unique(self.category_of[self.is_indicator]))

    def select(self, columns: Array) -> Self:
        return replace(self, types=self.types[columns], category_of=self.category_of[columns])

    def variables(self) -> Array:
        """For each feature, the number of the table's column that it comes from, counted from 0."""
        own = len(self.categories) + np.arange(len(self.types))
        keys = np.where(self.is_indicator, self.category_of, own)
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[inverse]

    def variable_names(self, columns: Array) -> Array:
        """The name of each of `variables`, given those of the features."""
        first = np.unique(self.variables(), return_index=True)[1]
        pairs = zip(columns[first], self.category_of[first], strict=True)
        return np.array(
            [name if at < 0 else self.categories[at].name for name, at in pairs], object
        )


def default_names(positions: Iterable[int]) -> Array:
    """The names of columns that have none, as in scikit-learn: x0, x1 and so on."""
    return np.array([f"x{at}" for at in positions], object)
