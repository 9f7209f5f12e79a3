"""Converts between Arrow and NumPy through buffers, since PyArrow's own way imports pandas."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import Array

_TRIED_FIRST = 16


def from_numbers(values: Array) -> Any:
    if values.dtype.kind == "b":
        return from_numbers(values.view(np.uint8)).cast(pa.bool_())
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def from_texts(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = map(pa.py_buffer, (offsets, b"".join(encoded)))
    return pa.LargeStringArray.from_buffers(len(encoded), *buffers)


def cast_early(text: Any, kind: Any) -> Any:
    """Cast a few cells first, to fail early: Arrow builds a message for every cell that fails."""
    text[:_TRIED_FIRST].cast(kind)
    return text.cast(kind)


def unchunked(column: Any) -> Any:
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks < 2:
        return column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)
    return column.combine_chunks()


def stored_numbers(column: Any) -> Array:
    """A view of a column's numbers. The value at a null is arbitrary."""
    column, kind = unchunked(column), column.type
    if pa.types.is_floating(kind):
        letter = "f"
    elif pa.types.is_integer(kind):
        letter = "i" if pa.types.is_signed_integer(kind) else "u"
    else:
        return stored_numbers(column.cast(pa.float64()))
    dtype = np.dtype(f"{letter}{kind.byte_width}")
    if not len(column):
        return np.empty(0, dtype)
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)


def nulls(column: Any) -> Array:
    return stored_numbers(column.is_null().cast(pa.uint8())).view(bool)


def numbers(column: Any) -> Array:
    """A column's numbers, with NaN for nulls."""
    values = stored_numbers(column)
    return np.where(nulls(column), np.nan, values) if column.null_count else values
