"""Turns whatever a Python caller has into a Dataset, and a Dataset back into the same kind."""

import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import zarr

from dimpipe.arrays.core import Array
from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.data.weights import checked_weights
from dimpipe.engine.rows import collect, to_dask
from dimpipe.errors import DataError
from dimpipe.registry import OPEN_OBJECT, resolve
from dimpipe.storage.dask_source import DaskSource, unmasked
from dimpipe.storage.paths import without_secrets
from dimpipe.storage.source import MemorySource, check_matrix
from dimpipe.storage.zarr.missing_chunks import check_chunks
from dimpipe.storage.zarr.source import ZarrSource


def as_dataset(x: Any, wanted: Features | None = None) -> Dataset:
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
    if scipy.sparse.issparse(x):
        check_matrix("X", x.shape, x.dtype)
        rows = scipy.sparse.csr_array(x, dtype=float if x.dtype.itemsize > 8 else None)
        if not (x if x.format == "csr" else rows).has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        return Dataset(MemorySource(rows))
    if not isinstance(x, np.ndarray | list) and (data := resolve(OPEN_OBJECT)(x, wanted)):
        return data
    return Dataset(MemorySource(_numbers(unmasked(x))))


def with_labels(data: Dataset, y: Any, sample_weight: Any = None, groups: Any = None) -> Dataset:
    """The dataset with whichever of these a Python caller gave."""
    if y is not None:
        target = np.asarray(y)
        target = target[:, 0] if target.ndim == 2 and target.shape[1] == 1 else target
        if target.ndim == 2 and target.shape[1] > 1 and len(target) == data.shape[0]:
            data = replace(data, target=None, targets=_several_targets(target), task=None)
        else:
            target = _one_for_each_row(data, target, "y")
            data = replace(data, target=target, targets=None, task=None)
    if groups is not None:
        data = replace(data, groups=_one_for_each_row(data, np.asarray(groups), "groups"))
    if sample_weight is None:
        return data
    try:
        weights = np.asarray(sample_weight, np.float64)
    except ValueError as error:
        raise DataError(f"sample_weight: expected numbers, but {error}. Convert it.") from None
    weights = _one_for_each_row(data, weights, "sample_weight")
    return checked_weights(replace(data, weights=weights, moments=None), "sample_weight")


def _several_targets(values: Array) -> Array:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"y: expected numbers in several targets, but {error}. Pass one.") from None


def _one_for_each_row(data: Dataset, values: Array, keyword: str) -> Array:
    if values.shape != data.shape[:1]:
        raise DataError(
            f"{keyword}: expected one value for each of {data.shape[0]:,} rows, found shape "
            f"{values.shape}."
        )
    return values


def like(x: Any, data: Dataset, *, gaps: bool = False) -> Any:
    """The rows of `data` in the kind of container that `x` came in: lazy in, lazy out."""
    if isinstance(x, Dataset):
        return data
    data = data.allowing_missing() if gaps else data
    if (
        isinstance(x, zarr.Array)
        or _is(x, "dask.array", "Array")
        or _is(x, "dask.dataframe", "DataFrame")
        or ((_is(x, "xarray", "DataArray") or _is(x, "xarray", "Dataset")) and x.chunks)
    ):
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
