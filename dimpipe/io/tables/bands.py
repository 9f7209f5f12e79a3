"""The bands of a table as Arrow tables, for the writers of CSV and Parquet."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import Array
from dimpipe.io.tables.arrow import from_numbers
from dimpipe.io.writing import BandedTable, as_matrix
from dimpipe.registry import unique_names


def arrow_bands(
    table: BandedTable, height: int, vector: str | None = None, rows: range | None = None
) -> Iterator[Any]:
    """An Arrow table for each band. With `vector`, the values are one list column of that name."""
    names = unique_names([*table.labels, *(table.names if vector is None else [vector])])
    for labels, columns in table.bands(height, rows):
        arrays = [_nullable(values) for values in labels.values()]
        if vector is not None:
            flat = from_numbers(as_matrix(columns, "--vector").T.reshape(-1))
            arrays.append(pa.FixedSizeListArray.from_arrays(flat, len(table.names)))
        elif isinstance(columns, np.ndarray):
            flat, length = _nullable(columns.reshape(-1)), columns.shape[1]
            arrays += (flat.slice(start, length) for start in range(0, len(flat), length))
        else:
            arrays += map(_nullable, columns)
        yield pa.table(arrays, names)


def _nullable(values: Array) -> Any:
    """An Arrow array with null for NaN. PyArrow's own way imports pandas, so numbers avoid it."""
    if values.dtype.kind not in "biuf":
        return pa.array(values, pa.string() if values.dtype.kind == "O" else None, from_pandas=True)
    numbers = from_numbers(values)
    if values.dtype.kind != "f" or not (gaps := np.isnan(values)).any():
        return numbers
    valid = pa.py_buffer(np.packbits(~gaps, bitorder="little"))
    return pa.Array.from_buffers(numbers.type, len(values), [valid, numbers.buffers()[1]])
