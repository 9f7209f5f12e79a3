"""The variables in a tree of HDF5 or Zarr groups, where a group may stand for one array.

AnnData stores sparse matrices and categorical columns as groups, and 10x Genomics its counts.
"""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.io.arrays.cf import text_of
from dimpipe.io.arrays.container import Variable
from dimpipe.io.sparse.variables import compressed_variable
from dimpipe.storage.labels import as_text, with_missing

Groups = Mapping[str, Mapping[str, Any]]
"""The attributes of each group, the root being ""."""

_PARTS = ("data", "indices", "indptr", "shape", "codes", "categories", "values", "mask")
# AnnData's matrices, and the frame that names the columns of each.
_NAMES_OF_COLUMNS = {
    "X": "var",
    "layers": "var",
    "raw": "raw/var",
    "raw.X": "raw.var",
    "obsm": None,
    "obsp": None,
}


def assembled(name: str, arrays: Mapping[str, Variable], groups: Groups) -> dict[str, Variable]:
    """The arrays, with each group that stands for one array in place of its parts."""
    variables = dict(arrays)
    for key, attributes in groups.items():
        parts = {part: arrays[at] for part in _PARTS if (at := posixpath.join(key, part)) in arrays}
        whole = _group_variable(f"{name}/{key}".rstrip("/"), key, parts, attributes)
        if whole is not None:
            for part in parts:
                del variables[posixpath.join(key, part)]
            variables[key] = whole
    for key in [key for key in variables if "/__categories/" in key]:  # AnnData before 0.8
        if (column := key.replace("/__categories/", "/")) in variables:
            variables[column] = _categorical(variables[column], variables.pop(key))
    for key in [key for key in variables if fnmatchcase(key, "uns/*_categories")]:  # before 0.7
        for frame in ("obs", "var"):
            column = f"{frame}/{key.removeprefix('uns/').removesuffix('_categories')}"
            if column in variables and variables[column].dtype.kind == "i":
                variables[column] = _categorical(variables[column], variables[key])
    for key in groups:  # Cell Ranger before 3.0
        if f"{key}/genes" in variables and f"{key}/barcodes" in variables:
            variables.setdefault(f"{key}/features/id", variables[f"{key}/genes"])
    if "obs" in groups and "var" in groups:
        _label_anndata(variables, groups)
    return variables


def _group_variable(
    name: str, key: str, parts: dict[str, Variable], attributes: Mapping[str, Any]
) -> Variable | None:
    """The sparse, categorical or nullable array that a group stands for, if any."""
    kind = text_of(attributes.get("encoding-type", attributes.get("h5sparse_format", "")))
    if {"data", "indices", "indptr"} <= parts.keys():
        stored = parts["data"], parts["indices"], parts["indptr"]
        if kind.startswith(("csr", "csc")):
            shape = attributes.get("shape", attributes.get("h5sparse_shape", ()))
            return compressed_variable(name, shape, *stored, by_rows=kind.startswith("csr"))
        if "shape" in parts:  # 10x: CSC of genes by cells, which is CSR of cells by genes
            cells = compressed_variable(name, parts["shape"].values()[::-1], *stored, by_rows=True)
            names = {"ids": f"{key}/barcodes", "columns": f"{key}/features/id"}
            return replace(cells, label_keys=names, is_main=True)
    if kind == "categorical" and {"codes", "categories"} <= parts.keys():
        return _categorical(parts["codes"], parts["categories"])
    if kind.startswith("nullable") and {"values", "mask"} <= parts.keys():
        values = parts["values"]
        if values.items is not None:
            return values
        return Variable(values.shape, values.dtype, items=_lazy(_masked, values, parts["mask"]))
    return None


def _categorical(codes: Variable, categories: Variable) -> Variable:
    return Variable(codes.shape, np.dtype(object), items=_lazy(_categories, codes, categories))


def _lazy(build: Callable[..., Array], *parts: Variable) -> Callable[[int, int], Array]:
    """A reader of slices that builds the whole column when it is first called."""
    built: list[Array] = []

    def read(start: int, stop: int) -> Array:
        if not built:
            built.append(build(*parts))
        return built[0][start:stop]

    return read


def _categories(codes: Variable, categories: Variable) -> Array:
    names = as_text(np.asarray(categories.values())) if categories.length else np.empty(0, object)
    return np.append(names, "")[np.clip(codes.values(), -1, len(names))]


def _masked(values: Variable, mask: Variable) -> Array:
    return with_missing(values.values(), mask.values().astype(bool))


def _label_anndata(variables: dict[str, Variable], groups: Groups) -> None:
    """Give each of AnnData's matrices its row and column names."""

    def index(frame: str) -> str:
        return f"{frame}/{text_of(groups.get(frame, {}).get('_index', '_index'))}"

    for key, variable in variables.items():
        if (top := key.partition("/")[0]) in _NAMES_OF_COLUMNS and len(variable.shape) == 2:
            names = {"ids": index("obs")}
            if frame := _NAMES_OF_COLUMNS[top]:
                names["columns"] = index(frame)
            variables[key] = replace(variable, label_keys=names, is_main=key == "X")
