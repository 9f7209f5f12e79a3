"""Zarr arrays and groups: plain, Xarray's, AnnData's, and our own `data.zarr`."""

import base64
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.io.arrays.cf import coding_of
from dimpipe.io.arrays.container import read_container
from dimpipe.io.arrays.hierarchy import assembled
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.arrays.zarr_result import with_tables
from dimpipe.io.genotypes.vcf import call_array, read_vcf_zarr
from dimpipe.io.request import Request
from dimpipe.storage.labels import as_text
from dimpipe.storage.stored import Loaded, Stored
from dimpipe.storage.zarr.chunks import COMPLETE, Chunks
from dimpipe.storage.zarr.missing_chunks import check_chunks, lost_chunks, present_chunks
from dimpipe.storage.zarr.source import ZarrArray, read_span, read_whole
from dimpipe.storage.zarr.stores import nodes_under, open_zarr


def read_zarr(path: Path, request: Request) -> Dataset:
    notices: list[str] = []
    variables = zarr_variables(path, request, notices)
    if key := call_array(variables, request):
        data = read_vcf_zarr(path, variables, key, request)
    else:
        data = read_container(str(path), variables, request)
    return data.with_notices(*notices)


def zarr_variables(
    path: Path, request: Request, notices: list[str] | None = None
) -> dict[str, Variable]:
    """The variables of a store. Opening one adds to `notices` if it has absent chunks."""
    root, name = open_zarr(path), str(path)
    variable = partial(_variable, request, [] if notices is None else notices)
    if isinstance(root, zarr.Array):
        return {"": variable(root, name, {})}
    nodes = {"": root, **nodes_under(path, root)}
    groups = {key: dict(node.attrs) for key, node in nodes.items() if isinstance(node, zarr.Group)}
    members: dict[str, dict[str, Any]] = {}
    for key in nodes.keys() - groups.keys():
        members.setdefault(posixpath.dirname(key), {})[posixpath.basename(key)] = nodes[key]
    arrays = {
        key: variable(node, f"{name}/{key}", members[posixpath.dirname(key)])
        for key, node in nodes.items()
        if key not in groups
    }
    variables = assembled(name, arrays, groups)
    if "X" in variables.keys() & nodes and nodes.get("X/data", nodes["X"]).attrs.get(COMPLETE):
        return with_tables(variables, root, name, request.options.transpose)
    return variables


def _variable(
    request: Request, notices: list[str], array: Any, name: str, siblings: Mapping[str, Any]
) -> Variable:
    attributes = dict(array.attrs)
    dimensions = getattr(array.metadata, "dimension_names", None)
    # Xarray's missing value is the fill value in Zarr version 2, and a base64 float in version 3.
    if "_ARRAY_DIMENSIONS" in attributes:
        dimensions = attributes["_ARRAY_DIMENSIONS"]
        if array.metadata.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif isinstance(fill := attributes.get("_FillValue"), str) and len(fill) == 12:
        attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
    named = tuple(dimensions) if dimensions and all(dimensions) else ()
    variable = Variable(array.shape, array.dtype, attributes=attributes, dimensions=named)
    check = partial(_check, request, attributes, siblings)
    if array.dtype.kind not in "biufc":
        return replace(variable, items=_Texts(array, name, check) if array.ndim == 1 else None)
    return replace(variable, stored=partial(_stored, array, name, check, notices))


def _stored(
    array: Any, name: str, check: Callable[[Chunks], list[str]], notices: list[str]
) -> Stored:
    if not array.ndim:
        return Loaded(read_whole(array, name))
    values = ZarrArray(array, name)
    if array.size:
        notices.extend(check(values.files))
    return values


def _check(
    request: Request, attributes: Mapping[str, Any], siblings: Mapping[str, Any], chunks: Chunks
) -> list[str]:
    """Refuse an array whose absent chunks look lost. Returns notices, unless it is a vector."""
    array, part = chunks.array, posixpath.basename(chunks.name)
    sparse = {"data", "indices", "indptr"} <= siblings.keys()
    vector = array.size == max(array.shape) and not (sparse and part == "data")
    missing = coding_of(attributes, array.dtype).missing
    if not vector:
        missing += tuple(request.options.missing_numbers)
    accepted = (
        request.options.accept_absent_rows
        or chunks.fill_value in missing
        # AnnData's columns with no missing value, or with one category, have no chunk at all.
        or (part == "mask" and "values" in siblings)
        or (part == "codes" and "categories" in siblings and siblings["categories"].size == 1)
        or ("encoding-type" in attributes and vector and _may_be_blank(request, chunks))
    )
    found = check_chunks(chunks, accept_absent=accepted, planning=request.planning, labels=vector)
    if found and sparse and part == "indices" and not (accepted or request.planning):
        _check_absent_indices(chunks, siblings["indptr"])
    return [] if vector else found


def _may_be_blank(request: Request, chunks: Chunks) -> bool:
    """Whether to accept absent chunks in an AnnData column, where long runs of 0 are usual.

    They are still judged in the names, the labels, and a column that the job relies on.
    """
    key = chunks.array.path.removesuffix("/codes").removesuffix("/values")
    frame, _, name = key.removeprefix("raw/").partition("/")
    if frame not in ("obs", "var") or name == "_index":
        return False
    if {key, name} & set(request.own_labels.values()):
        return False
    return not ({key, name} & set(request.annotations) and present_chunks(chunks).any())


def _check_absent_indices(chunks: Chunks, indptr: Any) -> None:
    """Refuse an absent chunk of a sparse matrix's indices, unless they can all be 0.

    Within a row indices differ, so that is so only if each entry of the chunk begins a row.
    """
    starts, length = np.unique(read_whole(indptr, chunks.name)), chunks.shape[0]
    for at in np.flatnonzero(~present_chunks(chunks)).tolist():
        first, last = at * length, min((at + 1) * length, int(starts[-1]))
        if np.searchsorted(starts, last) - np.searchsorted(starts, first + 1) < last - first - 1:
            raise lost_chunks(chunks, f"chunk {chunks.key((at,))} is absent")


@dataclass(eq=False)
class _Texts:
    """Reads part of a list of text, whose chunks are checked when it is first asked for."""

    array: zarr.Array[Any]
    name: str
    check: Callable[[Chunks], list[str]] | None

    def __call__(self, start: int, stop: int) -> Array:
        chunks = Chunks(self.array, self.name)
        if self.check is not None and self.array.size:
            self.check(chunks)
            self.check = None
        return as_text(read_span(chunks, start, stop))
