"""The bands of a table as Arrow tables, for the writers of CSV and Parquet."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.io.tables.arrow import from_numbers
from dimpipe.io.writing import BandedTable, as_matrix
from dimpipe.registry import unique_names


def arrow_bands(
    table: BandedTable, height: int, vector: str | None = None, rows: range | None = None
) -> Iterator[Any]:
    """An Arrow table for each band. With `vector`, the values are one list column of that name."""
    names = unique_names([*table.labels, *(table.names if vector is None else [vector])])
    for labels, columns in table.bands(height, rows):
        arrays = list(map(_typed, labels))
        if vector is not None:
            flat = from_numbers(as_matrix(columns, "--vector").T.reshape(-1))
            arrays.append(pa.FixedSizeListArray.from_arrays(flat, len(table.names)))
        elif isinstance(columns, np.ndarray):
            flat, length = _nullable(columns.reshape(-1)), columns.shape[1]
            arrays += (flat.slice(start, length) for start in range(0, len(flat), length))
        else:
            arrays += (
                _typed(one) if isinstance(one, Annotation) else _nullable(one) for one in columns
            )
        yield pa.table(arrays, names)


def _typed(annotation: Annotation) -> Any:
    """An annotation in the type that its file had."""
    about = annotation.attributes
    stored_as = about.get("stored_as")
    if "calendar" in about:  # Arrow has only one calendar
        return _nullable(annotation.texts())
    if annotation.levels is None:
        column = _nullable(annotation.values)
    else:
        codes = _nullable(np.ma.masked_less(annotation.values.astype(np.int32), 0))
        levels = _nullable(annotation.levels)
        if stored_as or not pa.types.is_string(levels.type):
            column = levels.take(codes)
        else:
            column = pa.DictionaryArray.from_arrays(
                codes, levels, ordered=about.get("ordered", False)
            )
    if "timezone" in about:
        return column.cast(pa.timestamp(column.type.unit, about["timezone"]))
    if decimal := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", stored_as or ""):
        kind = getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
        return column.cast(pa.string()).cast(kind)
    return column.cast(pa.string()) if stored_as == "text" else column


def _nullable(values: Array) -> Any:
    """An Arrow array with null for gaps. PyArrow's own way imports pandas, so numbers avoid it."""
    if values.dtype.kind not in "biuf":
        return pa.array(values, pa.string() if values.dtype.kind == "O" else None, from_pandas=True)
    numbers = from_numbers(np.ma.getdata(values))
    gaps = np.isnan(values) if values.dtype.kind == "f" else np.ma.getmask(values)
    if not gaps.any():
        return numbers
    valid = pa.py_buffer(np.packbits(~gaps, bitorder="little"))
    return pa.Array.from_buffers(numbers.type, len(values), [valid, numbers.buffers()[1]])
