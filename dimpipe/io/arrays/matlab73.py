"""The variables of MATLAB's version 7.3, which is HDF5 with each array's axes reversed."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.cf import text_of
from dimpipe.errors import DataError
from dimpipe.io.arrays.hdf5_array import open_dataset, stored_array
from dimpipe.io.arrays.matlab import NUMBERS, unreadable_class
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.sparse.variables import compressed_variable
from dimpipe.storage.stored import Stored, reversed_axes

INTERNAL_GROUPS = ("#refs#", "#subsystem#")


def is_one_variable(attributes: Mapping[str, Any]) -> bool:
    """Whether a group is a sparse matrix or an object. A struct's fields are each a variable."""
    return text_of(attributes.get("MATLAB_class", "struct")) != "struct"


def variable(node: Any, path: Path, key: str, attributes: Mapping[str, Any]) -> Variable:
    kind = text_of(attributes["MATLAB_class"])
    if "MATLAB_sparse" in attributes:
        return _sparse(node, path, key, int(attributes["MATLAB_sparse"]))
    if attributes.get("MATLAB_empty"):
        return Variable((0,), np.dtype(object))
    if not isinstance(node, h5py.Dataset) or kind not in (*NUMBERS, "char", "cell"):
        return unreadable_class(kind)
    shape = node.shape[::-1]
    if kind == "char":
        return Variable(shape[:1], np.dtype(object), items=partial(_rows, path.absolute(), key))
    if kind == "cell":
        if not _is_text(node.file[node[(0,) * node.ndim]]):
            return unreadable_class(kind)
        return Variable(shape, np.dtype(object), items=partial(_cells, path.absolute(), key))
    if node.dtype.names:
        return unreadable_class("complex", shape)
    return Variable(shape, node.dtype, partial(_dense, path, key))


def _dense(path: Path, key: str) -> Stored:
    return reversed_axes(stored_array(path, key))


def _sparse(group: Any, path: Path, key: str, rows: int) -> Variable:
    if "data" not in group:
        return Variable((0,), np.dtype(object))
    shape = (rows, len(group["jc"]) - 1)
    if group["data"].dtype.names:
        return unreadable_class("complex", shape)
    parts = [
        Variable(group[part].shape, group[part].dtype, partial(stored_array, path, f"{key}/{part}"))
        for part in ("data", "ir", "jc")
    ]
    return compressed_variable(f"{path}/{key}", shape, *parts, by_rows=False)


def _is_text(cell: Any) -> bool:
    return bool(cell.attrs.get("MATLAB_empty")) or text_of(cell.attrs.get("MATLAB_class")) == "char"


def _decoded(characters: Array) -> str:
    return characters.astype("<u2").tobytes().decode("utf-16-le", "replace")


def _rows(path: Path, key: str, start: int, stop: int) -> Array:
    """The texts in a matrix of characters, which are padded with spaces."""
    with open_dataset(path, key) as dataset:
        return np.array([_decoded(row).rstrip() for row in dataset[..., start:stop].T], object)


def _cells(path: Path, key: str, start: int, stop: int) -> Array:
    def text(cell: Any) -> str:
        if not _is_text(cell):
            raise DataError(f"{path}/{key}: its cells are not text. Save it with cellstr.")
        return "" if cell.attrs.get("MATLAB_empty") else _decoded(cell[...])

    with open_dataset(path, key) as dataset:
        file, references = dataset.file, dataset[...].reshape(-1)[start:stop]
        return np.array([text(file[at]) for at in references], object)
