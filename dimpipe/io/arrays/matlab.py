"""MATLAB files. Up to version 7 a variable is loaded whole; version 7.3 is HDF5."""

import math
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy.io.matlab import MatReadError, matfile_version

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.io.arrays.container import Variable
from dimpipe.io.files import reading
from dimpipe.io.request import Request, check_memory
from dimpipe.io.sparse.variables import open_compressed
from dimpipe.storage.source import Source
from dimpipe.storage.stored import Loaded

_SAVE_AS_HDF5 = "save it with -v7.3, which is read a part at a time"
# How much larger than the file a compressed sparse variable is taken to be.
_INFLATION = 8
_ERRORS = (MatReadError, ValueError, TypeError, IndexError, OSError, zlib.error)


def matlab_variables(path: Path, request: Request) -> dict[str, Variable]:
    with reading(path, "MATLAB file", *_ERRORS):
        listed = None if matfile_version(path)[0] == 2 else scipy.io.whosmat(path)
    if listed is None:
        from dimpipe.io.arrays.hdf5 import hdf5_variables

        return hdf5_variables(path, request)
    variables = {}
    for key, shape, kind in listed:
        if kind == "sparse":
            variables[key] = Variable(shape, FLOAT64, sparse=partial(_sparse, path, key))
        elif kind in ("char", "cell"):
            variables[key] = Variable(shape, np.dtype(object), items=partial(_texts, path, key))
        elif kind in np.sctypeDict or kind == "logical":
            dtype = np.dtype(bool if kind == "logical" else kind)
            stored = partial(_dense, path, key, math.prod(shape) * dtype.itemsize)
            variables[key] = Variable(shape, dtype, stored)
    return variables


def _load(path: Path, key: str) -> Any:
    with reading(path, "MATLAB file", *_ERRORS):
        return scipy.io.loadmat(path, variable_names=[key], spmatrix=False)[key]


def _dense(path: Path, key: str, size: int) -> Loaded:
    check_memory(f"{path}: loading {key}", 2 * size, _SAVE_AS_HDF5)
    values = _load(path, key)
    # A logical sparse matrix is listed as logical.
    return Loaded(values if isinstance(values, np.ndarray) else values.toarray())


def _sparse(path: Path, key: str, request: Request) -> Source:
    check_memory(f"{path}: loading {key}", _INFLATION * path.stat().st_size, _SAVE_AS_HDF5)
    matrix = _load(path, key).tocsc()
    parts = tuple(
        Variable(part.shape, part.dtype, partial(Loaded, part))
        for part in (matrix.data, matrix.indices, matrix.indptr)
    )
    return open_compressed(f"{path}/{key}", matrix.shape, parts, request, by_rows=False)


def _texts(path: Path, key: str, start: int, stop: int) -> Array:
    cells = _load(path, key).reshape(-1)[start:stop]
    return np.array(["".join(map(str, np.ravel(cell))).rstrip() for cell in cells], object)
