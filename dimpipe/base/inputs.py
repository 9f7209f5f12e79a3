"""Turns whatever a Python caller has into a Dataset, and a Dataset back into the same kind."""

import os
import sys
from typing import Any

import numpy as np
import scipy.sparse
import zarr

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.rows import collect, to_dask
from dimpipe.errors import DataError
from dimpipe.storage.dask_source import DaskSource, unmasked
from dimpipe.storage.paths import without_secrets
from dimpipe.storage.source import MemorySource, check_matrix
from dimpipe.storage.zarr.missing_chunks import check_chunks
from dimpipe.storage.zarr.source import ZarrSource


def as_dataset(x: Any, wanted: Array | None = None) -> Dataset:
    """`x` as a Dataset. If a frame has all the `wanted` columns, its others are ignored."""
    if isinstance(x, Dataset):
        return x
    if isinstance(x, str | os.PathLike):
        raise DataError(f'X: expected rows, found a path. Open it with dimpipe.read("{x}").')
    if isinstance(x, zarr.Array):
        source = ZarrSource(x, without_secrets(x.store_path).removeprefix("file://"))
        return Dataset(source, notices=tuple(check_chunks(source.chunks)))
    if _is(x, "dask.array", "Array"):
        return Dataset(DaskSource(x))
    if _is(x, "pandas", "DataFrame"):
        spare = wanted is not None and set(wanted) < set(x.columns)
        return _from_frame(x.loc[:, x.columns.isin(wanted)] if spare else x)
    if scipy.sparse.issparse(x):
        check_matrix("X", x.shape, x.dtype)
        rows = scipy.sparse.csr_array(x, dtype=float if x.dtype.itemsize > 8 else None)
        if not (x if x.format == "csr" else rows).has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        return Dataset(MemorySource(rows))
    return Dataset(MemorySource(_numbers(unmasked(x))))


def like(x: Any, data: Dataset) -> Any:
    """The rows of `data` in the kind of container that `x` came in: lazy in, lazy out."""
    if isinstance(x, Dataset):
        return data
    if isinstance(x, zarr.Array) or _is(x, "dask.array", "Array"):
        return to_dask(data)
    rows = collect(data)
    if scipy.sparse.isspmatrix(x) and scipy.sparse.issparse(rows):
        return scipy.sparse.csr_matrix(rows)
    return rows


def _is(x: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: if the module is not loaded, `x` is not of its class."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name))


def _numbers(values: Array) -> Array:
    if values.dtype != object:
        return values
    try:
        return values.astype(float)
    except ValueError as error:
        raise DataError(f"X: expected numbers, but {error}. Convert or remove it.") from None


def _from_frame(frame: Any) -> Dataset:
    names = np.asarray(frame.columns, object)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            try:
                if dtype.kind != "O":
                    raise TypeError
                frame.iloc[:, position].astype(float)
            except (TypeError, ValueError):
                raise DataError(
                    f'X, column "{names[position]}": expected numbers, found {dtype}. '
                    "Convert the column or drop it."
                ) from None
    plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes)
    values = frame.to_numpy() if plain else frame.to_numpy(float, na_value=np.nan)
    named = all(isinstance(name, str) for name in names)
    return Dataset(MemorySource(values), columns=names if named else None)
