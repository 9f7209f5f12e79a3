"""An AnnData object, in memory or backed by a file, as the variables that its file would have."""

from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.base.inputs import as_dataset
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.arrays.anndata import categorical, describe_matrices, nullable
from dimpipe.io.arrays.container import read_container
from dimpipe.io.arrays.hdf5 import hdf5_variables
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.arrays.zarr import zarr_variables
from dimpipe.io.request import Request
from dimpipe.storage.flat import flat_source
from dimpipe.storage.paths import as_path
from dimpipe.storage.source import Source
from dimpipe.storage.stacked import StackedPart, StackedSource

_NAME = "AnnData"


def read_anndata(adata: Any, request: Request) -> Dataset:
    """The rows of a backed object stay on disk, even if it is a view of some of them."""
    if not (adata.isbacked and adata.is_view):
        matrices = {"X": adata.X} | _named("layers", adata.layers) | _named("obsm", adata.obsm)
        frames = {"obs": adata.obs, "var": adata.var}
        frames |= {key: x for key, x in matrices.items() if hasattr(x, "columns")}
        matrices = {key: x for key, x in matrices.items() if key not in frames}
        if adata.raw is not None:
            matrices["raw/X"], frames["raw/var"] = adata.raw.X, adata.raw.var
        variables = {key: _matrix(key, x, request) for key, x in matrices.items() if x is not None}
        return _read(variables, frames, request)
    whole = adata._adata_ref  # AnnData has no public way to ask what a view is of
    rows, columns = np.arange(whole.n_obs)[adata._oidx], np.arange(whole.n_vars)[adata._vidx]
    if (np.diff(rows) <= 0).any() or request.options.transpose:
        raise DataError(
            f"{_NAME}: a view of a backed object must keep its rows in order. Select with a "
            "mask, or load the view with to_memory()."
        )
    matrix = _matrix("X", whole.X, request)
    picked = Variable(
        (whole.n_obs, len(columns)), matrix.dtype, sparse=partial(_picked, matrix, columns)
    )
    data = _read({"X": picked}, {"obs": whole.obs, "var": adata.var}, request)
    return data.select_rows(np.isin(np.arange(whole.n_obs), rows))


def _named(group: str, matrices: Any) -> dict[str, Any]:
    return {f"{group}/{name}": matrices[name] for name in matrices if name is not None}


def _read(variables: dict[str, Variable], frames: dict[str, Any], request: Request) -> Dataset:
    groups: dict[str, dict[str, Any]] = {"": {"encoding-type": "anndata"}}
    for key, frame in frames.items():
        frame = frame.to_memory() if hasattr(frame, "to_memory") else frame  # from read_lazy
        groups[key] = {"encoding-type": "dataframe", "column-order": list(map(str, frame.columns))}
        variables[f"{key}/_index"] = _vector(np.asarray(frame.index))
        for name, series in frame.items():
            variables[f"{key}/{name}"] = _column(f"{_NAME}/{key}/{name}", series)
    describe_matrices(_NAME, variables, groups)
    return read_container(_NAME, variables, request)


def _matrix(key: str, x: Any, request: Request) -> Variable:
    node = getattr(x, "group", x)  # a backed sparse matrix
    if isinstance(node, h5py.HLObject):
        return hdf5_variables(Path(node.file.filename), request)[node.name.strip("/")]
    if isinstance(node, zarr.Group):
        return zarr_variables(as_path(str(node.store_path)), request)[""]
    return Variable(x.shape, getattr(x, "dtype", FLOAT64), sparse=partial(_in_memory, key, x))


def _in_memory(key: str, x: Any, request: Request) -> Source:
    source = as_dataset(x.T if request.options.transpose else x).source
    source.name = f"{_NAME}/{key}"
    return source


def _picked(matrix: Variable, columns: Array, request: Request) -> Source:
    if matrix.sparse is not None:
        source = matrix.sparse(request)
    else:
        source = flat_source(request.for_many_passes(matrix.open()), f"{_NAME}/X")
    if np.array_equal(columns, np.arange(source.shape[1])):
        return source
    return StackedSource([StackedPart(source, columns)], source.name, len(columns))


def _column(name: str, series: Any) -> Variable:
    if series.dtype.name == "category":
        codes, levels = np.asarray(series.cat.codes), np.asarray(series.cat.categories)
        return categorical(name, _vector(codes), _vector(levels), series.cat.ordered)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return _vector(series.to_numpy())
    if series.dtype.kind in "biuf":
        values = series.fillna(series.dtype.type(0)).to_numpy(series.dtype.numpy_dtype)
    else:
        values = series.to_numpy(object)
    return nullable(_vector(values), _vector(series.isna().to_numpy()))


def _vector(values: Array) -> Variable:
    if values.dtype.kind in "biuf":
        return Variable.of(values)
    return Variable(values.shape, np.dtype(object), items=partial(_texts, values))


def _texts(values: Array, start: int, stop: int) -> Array:
    return np.array(list(map(str, values[start:stop])), object)
