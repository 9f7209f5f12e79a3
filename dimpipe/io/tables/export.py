"""A result's rows, or a table of its model, as the table that a writer is asked for."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.data.annotations import Annotation
from dimpipe.errors import DataError, JobError
from dimpipe.io.tables.rows import rows_table
from dimpipe.io.writers import Export
from dimpipe.io.writing import BandedTable, Columns, as_matrix


def table_of(export: Export, *, numbers: bool = False) -> BandedTable:
    """The table that an export asks for. With `numbers`, its values are one matrix."""
    options = export.options
    numbers |= options.vector is not None or options.dtype is not None
    table = export.table or (
        _model_table(export) if options.what else rows_table(export.chosen_rows(), numbers=numbers)
    )
    if options.dtype is None:
        return table
    return replace(table, columns=partial(_cast, table.columns, np.dtype(options.dtype)))


def _model_table(export: Export) -> BandedTable:
    """A table of the named step, or else of the last step that has one of this name."""
    steps, step, what = export.chosen_steps(), export.options.step, export.options.what
    for candidate in [steps[step]] if step else reversed(steps.values()):
        if table := candidate.tables().get(str(what)):
            parts = list(table.values.values())
            labels = {name: Annotation.of(np.asarray(one)) for name, one in table.labels.items()}
            return BandedTable(labels, list(table.values), len(parts[0]), partial(_band, parts))
    owner = f'The step "{step}" has no' if step else "No step of this result has"
    raise JobError(f"{owner} {what} to export. Choose another --what.")


def _band(columns: list[Array], start: int, stop: int) -> list[Array]:
    return [column[start:stop] for column in columns]


def _cast(columns: Columns, dtype: DType, start: int, stop: int) -> Array:
    values = as_matrix(columns(start, stop), "--dtype")
    with suppress(FloatingPointError), np.errstate(over="raise", under="ignore"):
        return values.astype(dtype, order="K", copy=False)
    with np.errstate(over="ignore"):
        column, row = np.argwhere(np.isinf(values.astype(dtype)) & np.isfinite(values))[0]
    raise DataError(
        f"Row {start + row:,} holds {values[column, row]:.6g}, which is too large for {dtype}. "
        "Choose a wider --dtype."
    )
