"""A result's rows, or a table of its model, as a table that is written a band at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.arrays.points import as_dense
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, JobError, suggestion
from dimpipe.io.writers import Export
from dimpipe.storage.source import Source, Tile
from dimpipe.units import MB

BAND_BYTES = 16 * MB
MOST_BAND_ROWS = 2**16
# A label that is text, as a Python string.
_LABEL_BYTES = 96

Columns = Callable[[int, int], Any]


@dataclass(frozen=True)
class BandedTable:
    """A table whose values are read a band of rows at a time. It can be sent to workers."""

    labels: dict[str, Any]
    """The columns that say what a row is, such as its id."""
    names: list[str]
    """The names of the other columns."""
    length: int
    columns: Columns
    """Takes a start and a stop row, and returns their values, column by column."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, len(self.names)

    @property
    def row_bytes(self) -> int:
        return 8 * len(self.names) + _LABEL_BYTES * len(self.labels)

    def height(self, size: int = BAND_BYTES) -> int:
        """The rows in a band of about `size` bytes."""
        return min(max(size // self.row_bytes, 1), MOST_BAND_ROWS)

    def bands(self, height: int, rows: range | None = None) -> Iterator[tuple[dict[str, Any], Any]]:
        """The labels and the columns of each band of these rows."""
        rows = range(self.length) if rows is None else rows
        # Reading a few labels decodes a whole chunk of them, so several bands share a read.
        together = min(BAND_BYTES // (_LABEL_BYTES * len(self.labels) + 1), MOST_BAND_ROWS)
        stretch = max(together // height, 1) * height
        for first in rows[::stretch]:
            last = min(first + stretch, rows.stop)
            labels = {name: values[first:last] for name, values in self.labels.items()}
            for start in range(first, last, height):
                stop = min(start + height, last)
                band = slice(start - first, stop - first)
                yield {name: one[band] for name, one in labels.items()}, self.columns(start, stop)


def table_of(export: Export) -> BandedTable:
    """The table that an export asks for."""
    options = export.options
    table = _model_table(export) if options.what else _rows_table(export.chosen_rows())
    if options.dtype is None:
        return table
    return replace(table, columns=partial(_cast, table.columns, np.dtype(options.dtype)))


def _rows_table(data: Dataset) -> BandedTable:
    roles = {"id": data.ids, "target": data.target, "groups": data.groups}
    labels = {name: values for name, values in roles.items() if values is not None}
    names = [f"x{at}" for at in range(data.shape[1])] if data.columns is None else data.columns
    return BandedTable(labels, list(names), data.shape[0], partial(_stored_columns, data.source))


def _stored_columns(source: Source, start: int, stop: int) -> Array:
    tile = Tile(slice(start, stop), slice(0, source.shape[1]))
    return as_dense(source.read(tile, Workspace())).T


def _model_table(export: Export) -> BandedTable:
    """A table of the named step, or else of the last step that has one of this name."""
    steps, step, what = export.steps, export.options.step, export.options.what
    if step is not None and step not in steps:
        raise JobError(f'The result has no step "{step}". {suggestion(step, steps)}')
    for candidate in [steps[step]] if step else reversed(list(steps.values())):
        if table := candidate.tables().get(str(what)):
            parts = list(table.values.values())
            columns = partial(_band, parts)
            return BandedTable(table.labels, list(table.values), len(parts[0]), columns)
    owner = f'The step "{step}" has no' if step else "No step of this result has"
    raise JobError(f"{owner} {what} to export. Choose another --what.")


def _band(columns: list[Array], start: int, stop: int) -> list[Array]:
    return [column[start:stop] for column in columns]


def _cast(columns: Columns, dtype: DType, start: int, stop: int) -> Array:
    values = as_matrix(columns(start, stop), "--dtype")
    with np.errstate(over="ignore"):
        cast = values.astype(dtype, order="K", copy=False)
    if (overflows := np.isinf(cast) & np.isfinite(values)).any():
        column, row = np.argwhere(overflows)[0]
        raise DataError(
            f"Row {start + row:,} holds {values[column, row]:.6g}, which is too large for {dtype}. "
            "Choose a wider --dtype."
        )
    return cast


def as_matrix(columns: Any, user: str) -> Array:
    """A band's columns as the rows of one array of numbers, which `user` needs."""
    values = np.asarray(columns)
    if values.dtype.kind not in "biuf":
        raise JobError(
            f"{user} takes only numbers, and this table holds text. Write plain columns."
        )
    return values
