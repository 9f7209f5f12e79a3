"""A column of lists, tensors or Spark vectors that is itself the data."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.session import current
from dimpipe.errors import DataError, listing, suggestion
from dimpipe.io.parquet.columns import is_number
from dimpipe.io.parquet.pages import ListChunk, list_chunks
from dimpipe.io.parquet.source import Field, vector_lengths
from dimpipe.io.parquet.table import ParquetTable, is_spark_vector
from dimpipe.io.request import Request
from dimpipe.io.tables.roles import Column, Roles, find_labels, left_out
from dimpipe.storage.paths import is_remote

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.FixedShapeTensorType)
# Arrow decodes this many values in the time that Numba takes to load.
_FEWEST_PAGED_CELLS = 30_000_000
# A smaller budget has better uses for Numba's memory.
_LEAST_PAGED_MEMORY = 5 * NUMBA_BYTES


def element_type(kind: Any) -> Any:
    """The type of the values, under any lists."""
    kind = kind.field("values").type if is_spark_vector(kind) else kind
    return element_type(kind.value_type) if isinstance(kind, _LISTS) else kind


def _holds_lists_of_numbers(kind: Any) -> bool:
    element = element_type(kind)
    return element is not kind and is_number(element)


def array_column(table: ParquetTable, request: Request) -> str | None:
    """The name of the list column that holds the features, or None if plain columns do."""
    name, options = table.name, request.options
    lists = [one for one, kind in table.types.items() if _holds_lists_of_numbers(kind)]
    if request.labels_only or (request.wanted and request.wanted.names is not None):
        return None
    if (wanted := request.array(lists)) is not None:
        if wanted not in lists:
            raise DataError(f'{name} has no list column "{wanted}". {suggestion(wanted, lists)}')
        return wanted
    if options.columns:
        chosen = [one for one in lists if one in options.columns]
        if chosen and len(options.columns) > 1:
            raise DataError(f'{name}: "{chosen[0]}" is a list. Name it alone, as "array".')
        return next(iter(chosen), None)
    lists = [one for one in lists if one not in options.exclude]
    if len(lists) > 1:
        raise DataError(
            f'{name} has several list columns: {listing(lists)}. Name one as "array" under "input".'
        )
    return next(iter(lists), None)


def beside_array(name: str, columns: list[Column], array: str, request: Request) -> Roles:
    """The roles of the other columns when a list column is the data: labels, or left out."""
    labels = find_labels(name, columns, request)
    others = [one.name for at, one in enumerate(columns) if at not in labels.values()]
    others = [one for one in others if one != array and one not in request.annotations]
    notice = left_out(name, others, f'beside the list column "{array}"')
    return Roles([], labels, (notice,) if notice else ())


def array_field(file: Any, table: ParquetTable, array: str) -> Field:
    """The column, with the shape of its first list that is not empty."""
    for (column,) in table.batches(file, [array], 16):
        if (lengths := vector_lengths(column)).max() > 0:
            at = int(np.argmax(lengths > 0))
            shape, inner = [int(lengths[at])], column.slice(at, 1)
            while isinstance(inner.type, _LISTS) and isinstance(inner.type.value_type, _LISTS):
                inner = inner.flatten()
                shape.append(int(vector_lengths(inner).max(initial=0)))
            return Field(array, tuple(shape))
    raise DataError(f'{table.name}: every list in "{array}" is empty. Choose another "array".')


def paged_chunks(
    path: Path, file: Any, table: ParquetTable, field: Field, files: int
) -> list[ListChunk | None]:
    """The column's chunks, if they are worth decoding from their pages."""
    many = file.metadata.num_rows * field.width * files >= _FEWEST_PAGED_CELLS
    floats = pa.types.is_floating(element_type(table.types[field.name]))
    if not (many and floats) or is_remote(path) or current().memory < _LEAST_PAGED_MEMORY:
        return []
    return list_chunks(path, file, field.name, field.width)


def with_grid(data: Dataset, kind: Any, field: Field) -> Dataset:
    """The rows with the shape of a tensor, or of lists in lists."""
    shape, names = field.shape, None
    if isinstance(kind, pa.FixedShapeTensorType):
        shape, names = tuple(kind.shape), kind.dim_names
        if order := kind.permutation:  # its axes are stored in another order
            cells = np.arange(math.prod(shape)).reshape(shape).transpose(order)
            data, shape = data.select_columns(cells.ravel()), cells.shape
            names = names and [names[axis] for axis in order]
    if len(shape) < 2:
        return data
    names = names or [f"axis_{axis + 1}" for axis in range(len(shape))]
    return replace(data, grid=Grid(tuple(names), shape))
