"""Lines a dataset's columns up with those of a fitted step, or of another file."""

from collections import Counter
from dataclasses import dataclass

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.errors import DataError, listing


@dataclass(frozen=True, eq=False)
class Features:
    """The columns that a model or a first file has, by their names or their grid."""

    names: Array | None
    grid: Grid | None
    owner: str = "the model"
    """Whose columns they are, for messages."""

    def taken_from(self, data: Dataset) -> Dataset:
        """These columns of `data`, matched by name or coordinate. The caller checks the count."""
        if self.names is not None and data.columns is not None:
            return data.select_columns(self.positions(data.name, data.columns.tolist()))
        if self.grid is None:
            return data
        if data.grid is not None and len(data.grid.shape) == len(self.grid.shape):
            return data.select_columns(data.grid.columns_at(self.grid, data.name, self.owner))
        return (
            data.select_columns(self.grid.flat_indices) if data.shape[1] == self.grid.size else data
        )

    def positions(self, name: str, found: list[str]) -> list[int]:
        """Where the wanted names are among those found."""
        assert self.names is not None
        names = self.names.tolist()
        if found == names:
            return list(range(len(names)))
        positions = {column: position for position, column in enumerate(found)}
        if absent := [column for column in names if column not in positions]:
            raise DataError(
                f"{name} lacks {len(absent):,} of the {len(names):,} columns of {self.owner}: "
                f"{listing(absent)}. It has {listing(found)}. Add or rename them."
            )
        counts = Counter(found) | Counter(names)
        if repeated := [column for column in dict.fromkeys(names) if counts[column] > 1]:
            raise DataError(
                f"{name}: columns cannot be matched, since several are named "
                f"{listing(repeated)}. Give each its own name, or keep the order of {self.owner}."
            )
        return [positions[column] for column in names]
