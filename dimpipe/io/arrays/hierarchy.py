"""The variables in a tree of HDF5 or Zarr groups, where a group may stand for one array.

AnnData stores sparse matrices and categorical columns as groups, and 10x Genomics its counts.
"""

import posixpath
from collections.abc import Mapping
from typing import Any

from dimpipe.data.cf import text_of
from dimpipe.io.arrays.anndata import Groups, categorical, describe_matrices, nullable
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.sparse.tenx import describe_hdf5_counts
from dimpipe.io.sparse.variables import compressed_variable

_PARTS = ("data", "indices", "indptr", "shape", "codes", "categories", "values", "mask")


def assembled(name: str, arrays: Mapping[str, Variable], groups: Groups) -> dict[str, Variable]:
    """The arrays, with each group that stands for one array in place of its parts."""
    variables = dict(arrays)
    for key, attributes in groups.items():
        prefix = posixpath.join(key, "")
        parts = {part: arrays[prefix + part] for part in _PARTS if prefix + part in arrays}
        whole = _group_variable(f"{name}/{key}".rstrip("/"), parts, attributes)
        if whole is not None:
            for part in parts:
                del variables[prefix + part]
            variables[key] = whole
            if "shape" in parts:
                describe_hdf5_counts(variables, key)
    if "obs" in groups and "var" in groups:
        describe_matrices(name, variables, groups)
    return variables


def _group_variable(
    name: str, parts: dict[str, Variable], attributes: Mapping[str, Any]
) -> Variable | None:
    """The sparse, categorical or nullable array that a group stands for, if any."""
    kind = text_of(attributes.get("encoding-type", attributes.get("h5sparse_format", "")))
    if {"data", "indices", "indptr"} <= parts.keys():
        stored = parts["data"], parts["indices"], parts["indptr"]
        if kind.startswith(("csr", "csc")):
            shape = attributes.get("shape", attributes.get("h5sparse_shape", ()))
            return compressed_variable(name, shape, *stored, by_rows=kind.startswith("csr"))
        if "shape" in parts:  # 10x: CSC of genes by cells, which is CSR of cells by genes
            return compressed_variable(name, parts["shape"].values()[::-1], *stored, by_rows=True)
    numbers = {part for part, variable in parts.items() if variable.stored}
    if kind == "categorical" and "codes" in numbers and "categories" in parts:
        return categorical(name, parts["codes"], parts["categories"], attributes.get("ordered"))
    if kind.startswith("nullable") and "mask" in numbers and "values" in parts:
        return nullable(parts["values"], parts["mask"])
    return None
