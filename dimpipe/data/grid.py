"""The shape that a row had before it was flattened: a map, an image, a spectrum."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.cf import Role, role_of, stated_role
from dimpipe.errors import DataError, listing
from dimpipe.storage.labels import as_text

# Places this many degrees apart are one: files round their coordinates differently.
_SAME_DEGREES = 1e-3


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Values over some of a grid's dimensions, such as the latitudes of a curvilinear grid."""

    dimensions: tuple[str, ...]
    values: Array


@dataclass(frozen=True, eq=False)
class Grid:
    """Named dimensions, and which of their cells the columns of a dataset are."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    coordinates: dict[str, Array] = field(default_factory=dict)
    """The values along each dimension that has any."""
    cells: Array | None = None
    """Each column's index in the flattened grid; None if they are all the cells, in order."""
    auxiliary: dict[str, Coordinate] = field(default_factory=dict)
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    """The CF attributes of coordinates of either kind."""
    variables: dict[str, dict[str, str]] = field(default_factory=dict)
    """The name and CF attributes of what was measured. The name is "" if there is none."""

    def __str__(self) -> str:
        pairs = zip(self.dimensions, self.shape, strict=True)
        return " x ".join(f"{size:,} {dimension}" for dimension, size in pairs)

    @classmethod
    def flat(cls, width: int) -> Self:
        """That of columns which have only their positions."""
        return cls(("column",), (width,))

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

    def along(self, name: str) -> Array:
        """Each column's value of a coordinate, or its index in a dimension that has none."""
        indices = np.unravel_index(self.flat_indices, self.shape)
        if (found := self.auxiliary.get(name)) is not None:
            places = tuple(indices[self.dimensions.index(one)] for one in found.dimensions)
            return np.broadcast_to(found.values[places], indices[0].shape)
        index = indices[self.dimensions.index(name)]
        return self.coordinates[name][index] if name in self.coordinates else index

    def find(self, role: Role) -> str | None:
        """The coordinate with this role. One that states it goes before one that is so named."""
        about = {
            name: self.attributes.get(name, {}) for name in (*self.auxiliary, *self.coordinates)
        }
        found = (name for name in about if role_of(name, about[name]) == role)
        return max(found, key=lambda name: stated_role(about[name]) == role, default=None)

    def columns_at(self, wanted: "Grid", name: str, owner: str) -> Array:
        """Which of these columns lie where those of `wanted` do, whatever the order of either."""
        if self._is_like(wanted):
            return np.arange(self.size)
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
        self.select(columns)._check_places(wanted, name, owner)
        return columns

    def _is_like(self, other: "Grid") -> bool:
        """Whether both are whole and share their coordinates' arrays, as like files do."""

        def identity(grid: Grid) -> tuple[object, ...]:
            arrays = grid.coordinates | {name: one.values for name, one in grid.auxiliary.items()}
            return grid.dimensions, grid.shape, {name: id(one) for name, one in arrays.items()}

        return self.cells is None and other.cells is None and identity(self) == identity(other)

    def _check_places(self, wanted: "Grid", name: str, owner: str) -> None:
        """Refuse columns that their dimensions line up, but that lie in other places."""
        if any("cf_role" in about for about in wanted.attributes.values()):
            return  # a station keeps its id when it is moved, or surveyed again
        for theirs, coordinate in wanted.auxiliary.items():
            role = role_of(theirs, wanted.attributes.get(theirs, {}))
            if role in ("time", "member") or not (role or coordinate.values.dtype.kind == "O"):
                continue
            ours = theirs if theirs in self.auxiliary else None
            if role in ("latitude", "longitude"):
                ours = ours or self.find(role)
            if ours is None:
                continue
            found, expected = self.along(ours), wanted.along(theirs)
            if len(moved := np.flatnonzero(_differ(found, expected, role))):
                raise DataError(
                    f'{name} has {ours} "{found[moved[0]]}" where {owner} has '
                    f'"{expected[moved[0]]}". Put it on the same grid, or name its stations by a '
                    'variable with cf_role = "timeseries_id".'
                )


def _differ(found: Array, expected: Array, role: Role | None) -> Array:
    if "O" in (found.dtype.kind, expected.dtype.kind):
        return found != expected
    apart = found.astype(float) - expected
    if role == "longitude":
        apart = (apart + 180) % 360 - 180
    in_degrees = role in ("latitude", "longitude")
    return np.abs(apart) > (_SAME_DEGREES if in_degrees else 1e-6 * np.abs(expected))


def _find(values: Array, wanted: Array) -> Array:
    """The position of each wanted value, or -1."""
    if np.array_equal(values, wanted):
        return np.arange(len(values))
    if values.dtype.kind == wanted.dtype.kind == "f":
        # One file may keep in float32 the coordinates that another keeps in float64.
        coarser = min(values.dtype, wanted.dtype, key=lambda dtype: dtype.itemsize)
        values, wanted = values.astype(coarser), wanted.astype(coarser)
    elif (values.dtype.kind == "O") != (wanted.dtype.kind == "O"):  # ids as numbers and as text
        values, wanted = as_text(values), as_text(wanted)
    positions = {value: at for at, value in enumerate(values.tolist())}
    return np.array([positions.get(value, -1) for value in wanted.tolist()])
