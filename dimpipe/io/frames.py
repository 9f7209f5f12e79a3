"""Data frames in memory: pandas', Dask's, and any that speaks Arrow, such as Polars'."""

import weakref
from numbers import Real
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.engine.session import current
from dimpipe.errors import DataError
from dimpipe.io.request import Request
from dimpipe.storage.dask_source import DaskSource
from dimpipe.storage.labels import as_text
from dimpipe.storage.scratch import ScratchFile
from dimpipe.storage.source import MemorySource

NAME = "X"


def frame_values(frame: Any, wanted: Features | None) -> Dataset:
    """A frame whose columns are all features. If it has those `wanted`, others are ignored."""
    if not hasattr(frame, "iloc"):
        frame = _arrow(frame)
    labels = list(frame.columns if hasattr(frame, "iloc") else frame.column_names)
    names, taken = _names(labels), np.arange(len(labels))
    if wanted is not None and wanted.names is not None and set(wanted.names) < set(names):
        known = set(wanted.names)
        taken = np.flatnonzero([name in known for name in names])
    if hasattr(frame, "iloc"):
        source = _from_pandas(frame if len(taken) == len(names) else frame.iloc[:, taken])
    else:
        source = MemorySource(_from_arrow(frame.select(taken.tolist())))
    if _only_numbered(labels, wanted):
        # Those are no names, but a frame in another order can still be told by them.
        numbers = {"column": np.array(labels)}
        return Dataset(source, grid=Grid(("column",), (len(labels),), numbers))
    return Dataset(source, names[taken])


def _names(labels: list[Any]) -> Array:
    if all(isinstance(label, Real) for label in labels):
        return as_text(np.array(labels))
    return np.array([str(label) for label in labels], object)


def _only_numbered(labels: list[Any], wanted: Features | None) -> bool:
    """Whether the columns are numbered from 0, as by default, or are to meet some that were."""
    if not all(isinstance(label, Real) for label in labels):
        return False
    is_default = labels == list(range(len(labels)))
    if wanted is None:
        return is_default
    if wanted.names is None:
        return True
    meets_names = "0" in wanted.names or set(wanted.names) < set(_names(labels))
    return is_default and not meets_names


def _arrow(frame: Any) -> Any:
    import pyarrow as pa

    return pa.table(frame.collect() if type(frame).__name__ == "LazyFrame" else frame)


def _from_arrow(table: Any) -> Array:
    import pyarrow as pa

    from dimpipe.io.tables.annotations import kind_of
    from dimpipe.io.tables.arrow import numbers

    for field in table.schema:
        if kind_of(field.type) != "number" and field.type not in (pa.bool_(), pa.null()):
            raise _no_numbers(field.name, field.type)
    single = set(table.schema.types) <= {pa.float16(), pa.float32()}
    values = np.empty(table.shape, np.float32 if single else np.float64, order="F")
    for at, column in enumerate(table.columns):
        values[:, at] = numbers(column)
    return values


def _from_pandas(frame: Any) -> Any:
    lazy = hasattr(type(frame), "to_dask_array")
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf" and (lazy or not _converts(frame.iloc[:, position])):
            raise _no_numbers(frame.columns[position], dtype)
    plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes)
    if lazy:
        return DaskSource((frame if plain else frame.astype(float)).to_dask_array(lengths=True))
    return MemorySource(frame.to_numpy() if plain else frame.to_numpy(float, na_value=np.nan))


def _converts(column: Any) -> bool:
    try:
        return column.dtype.kind == "O" and column.astype(float) is not None
    except (TypeError, ValueError):
        return False


def _no_numbers(column: object, found: object) -> DataError:
    return DataError(
        f'{NAME}, column "{column}": expected numbers, found {found}. Convert the column or drop '
        'it; or take text as categories, with dimpipe.read(X, categorical="auto").'
    )


def read_frame(frame: Any, request: Request) -> Dataset:
    """A frame as a table, with ids, labels and categories. It is read from a copy in scratch."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from dimpipe.io.parquet.reader import read_parquet

    copy, writer = ScratchFile(current().scratch, ".parquet"), None
    lazy = hasattr(type(frame), "to_dask_array")
    try:
        for part in (one.compute() for one in frame.partitions) if lazy else [frame]:
            if hasattr(part, "iloc"):
                part = part.set_axis(_names(list(part.columns)), axis=1)
                schema = writer and writer.schema
                part = pa.Table.from_pandas(part, schema, preserve_index=False if lazy else None)
            table = _arrow(part)
            writer = writer or pq.ParquetWriter(copy.path, table.schema, compression="none")
            writer.write_table(table, row_group_size=2**16)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"{NAME} is no table of typed columns ({error}). Convert it.") from None
    finally:
        if writer is not None:
            writer.close()
    data = read_parquet(copy.path, request, NAME)
    for reader in (data.source, data.source_obs):  # the copy lasts as long as either
        weakref.finalize(reader, id, copy)
    return data
