"""Lines a dataset's columns up with those of a fitted step, or of another file."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotations
from dimpipe.data.categories import with_indicators
from dimpipe.data.cf import check_variables
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.data.implied_zeros import with_implied_zeros
from dimpipe.data.schema import Category
from dimpipe.data.variants import like_variants
from dimpipe.errors import DataError, listing

_MODEL = "the model"


@dataclass(frozen=True, eq=False)
class Features:
    """The columns that a model or a first file has, by their names or their grid."""

    names: Array | None
    grid: Grid | None
    owner: str = _MODEL
    """Whose columns they are, for messages."""
    categories: tuple[Category, ...] = ()
    """The categorical columns whose indicators are among the names."""
    var: Annotations = field(default_factory=Annotations)
    partial: bool = False
    """Whether a file may lack some of the names."""

    @classmethod
    def of(cls, data: Dataset, owner: str = _MODEL) -> Self:
        return cls(data.columns, data.grid, owner, data.categories, data.var)

    def __getstate__(self) -> dict[str, Any]:
        """With `var` read, so that a pickled step does not need the file that it was fitted on."""
        read = {name: one.select(slice(None)) for name, one in self.var.opened(self.var).items()}
        return vars(self) | {"var": Annotations(read)}

    def select(self, columns: Array) -> Self:
        names = None if self.names is None else self.names[columns]
        present = set(() if names is None else names)
        categories = tuple(one for one in self.categories if not present.isdisjoint(one.indicators))
        grid, var = self.grid and self.grid.select(columns), self.var.select(columns)
        return replace(self, names=names, grid=grid, categories=categories, var=var)

    def without_indicators(self) -> Self:
        """The columns that a file holds as numbers."""
        if self.names is None or not self.categories:
            return self
        indicators = {name for category in self.categories for name in category.indicators}
        return self.select(np.flatnonzero([name not in indicators for name in self.names]))

    def taken_from(self, data: Dataset) -> Dataset:
        """These columns of `data`, matched by name or coordinate. The caller checks the count."""
        if self.grid is not None and data.grid is not None:
            check_variables(data.grid.variables, self.grid.variables, data.name, self.owner)
        if lacking := [one for one in self.categories if self._must_encode(one, data)]:
            data = with_indicators(data, lacking, self._table_order())
        if self.names is not None:
            data = like_variants(data, self.var, self.names, self.owner)
            data = with_implied_zeros(data, self.names)
        if self.names is not None and data.columns is not None:
            return data.select_columns(self.positions(data.name, data.columns.tolist()))
        if self.grid is None:
            return data
        if data.grid is not None and len(data.grid.shape) == len(self.grid.shape):
            return data.select_columns(data.grid.columns_at(self.grid, data.name, self.owner))
        return (
            data.select_columns(self.grid.flat_indices) if data.shape[1] == self.grid.size else data
        )

    def _must_encode(self, category: Category, data: Dataset) -> bool:
        """Whether the data has this column with other levels, or not as indicators at all."""
        if data.columns is None or category in data.categories or not data.has_stored_values:
            return False
        return category.name in data.source_obs or category.indicators[0] not in data.columns

    def _table_order(self) -> list[str]:
        assert self.names is not None
        owners = {name: one.name for one in self.categories for name in one.indicators}
        return [owners.get(name, name) for name in self.names]

    def positions(self, name: str, found: list[str]) -> list[int]:
        """Where the wanted names are among those found."""
        assert self.names is not None
        names = self.names.tolist()
        if found == names:
            return list(range(len(names)))
        positions = {column: position for position, column in enumerate(found)}
        absent = [column for column in names if column not in positions]
        if self.partial and len(absent) < len(names):
            names = [column for column in names if column in positions]
        elif absent:
            joins = "outer" if self.owner == _MODEL else "inner or outer"
            or_join = f', or set "input.join" to {joins}.'
            raise DataError(
                f"{name} lacks {len(absent):,} of the {len(names):,} columns of {self.owner}: "
                f"{listing(absent)}. It has {listing(found)}. Add or rename them"
                + ("." if self.partial or len(absent) == len(names) else or_join)
            )
        counts = Counter(found) | Counter(names)
        if repeated := [column for column in dict.fromkeys(names) if counts[column] > 1]:
            raise DataError(
                f"{name}: columns cannot be matched, since several are named "
                f"{listing(repeated)}. Give each its own name, or keep the order of {self.owner}."
            )
        return [positions[column] for column in names]
