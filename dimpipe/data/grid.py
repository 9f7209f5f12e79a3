"""The shape that a row had before it was flattened: a map, an image, a spectrum."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError, listing


@dataclass(frozen=True, eq=False)
class Grid:
    """Named dimensions, and which of their cells the columns of a dataset are."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    coordinates: dict[str, Array] = field(default_factory=dict)
    """The values along each dimension that has any."""
    cells: Array | None = None
    """Each column's index in the flattened grid; None if they are all the cells, in order."""

    def __str__(self) -> str:
        pairs = zip(self.dimensions, self.shape, strict=True)
        return " x ".join(f"{size:,} {dimension}" for dimension, size in pairs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def flat_indices(self) -> Array:
        """Each column's index in the flattened grid."""
        return np.arange(self.size) if self.cells is None else self.cells

    def select(self, columns: Array) -> Self:
        return replace(self, cells=self.flat_indices[columns])

    def unflatten(self, rows: Array) -> Array:
        """Rows, such as components, in the grid's shape, with NaN where a column was left out."""
        filled = np.full((*rows.shape[:-1], self.size), np.nan)
        filled[..., self.flat_indices] = rows
        return filled.reshape(*rows.shape[:-1], *self.shape)

    def along(self, dimension: str) -> Array:
        """Each column's coordinate in one dimension, or its index if there are no coordinates."""
        index = np.unravel_index(self.flat_indices, self.shape)[self.dimensions.index(dimension)]
        return self.coordinates[dimension][index] if dimension in self.coordinates else index

    def columns_at(self, wanted: "Grid", name: str, owner: str) -> Array:
        """Which of these columns lie where those of `wanted` do, whatever the order of either."""
        named_alike = set(self.dimensions) == set(wanted.dimensions)
        partners = self.dimensions if named_alike else wanted.dimensions
        indices = dict(
            zip(wanted.dimensions, np.unravel_index(wanted.flat_indices, wanted.shape), strict=True)
        )
        ours = []
        for dimension, size, partner in zip(self.dimensions, self.shape, partners, strict=True):
            if dimension in self.coordinates and partner in wanted.coordinates:
                values = wanted.coordinates[partner]
                found = _find(self.coordinates[dimension], values)[indices[partner]]
                if (found < 0).any():
                    absent = np.unique(values[indices[partner][found < 0]])
                    raise DataError(
                        f"{name} has no {dimension} {listing(absent, 4)}, which {owner} has. "
                        "Put it on the same grid."
                    )
                ours.append(found)
            elif size == wanted.shape[wanted.dimensions.index(partner)]:
                ours.append(indices[partner])
            else:
                raise DataError(
                    f"{name} has rows of {self}, but {owner} has {wanted}. Give both one shape."
                )
        column_of_cell = np.full(self.size, -1)
        column_of_cell[self.flat_indices] = np.arange(len(self.flat_indices))
        columns = column_of_cell[np.ravel_multi_index(ours, self.shape)]
        if (columns < 0).any():
            raise DataError(
                f"{name} lacks {np.count_nonzero(columns < 0):,} of the cells that {owner} has. "
                "Give it the same cells."
            )
        return columns


def _find(values: Array, wanted: Array) -> Array:
    """The position of each wanted value, or -1."""
    if np.array_equal(values, wanted):
        return np.arange(len(values))
    if values.dtype.kind == wanted.dtype.kind == "f":
        # One file may keep in float32 the coordinates that another keeps in float64.
        coarser = min(values.dtype, wanted.dtype, key=lambda dtype: dtype.itemsize)
        values, wanted = values.astype(coarser), wanted.astype(coarser)
    positions = {value: at for at, value in enumerate(values.tolist())}
    return np.array([positions.get(value, -1) for value in wanted.tolist()])
