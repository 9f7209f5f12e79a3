"""Zarr arrays and groups: plain, Xarray's, AnnData's, and our own `data.zarr`."""

import base64
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dimpipe.core.dataset import Dataset
from dimpipe.core.grid import Grid
from dimpipe.numerics.arrays import Array, Workspace
from dimpipe.readers.container import Entry, read_container
from dimpipe.readers.hierarchy import assembled
from dimpipe.readers.request import Request
from dimpipe.store.census import check_chunks
from dimpipe.store.chunks import COMPLETE, Chunks
from dimpipe.store.labels import as_text
from dimpipe.store.stored import Stored
from dimpipe.store.writing import save_array
from dimpipe.store.zarr_source import ZarrArray, open_zarr, read_region, read_whole

LABEL_ARRAYS = {"columns": "column", "ids": "id", "target": "target", "groups": "groups"}
"""Where `data.zarr` keeps each of a Dataset's labels."""
GRID = "grid"
_CELLS = "feature_cell"


def read_zarr(path: Path, request: Request) -> Dataset:
    notices: list[str] = []
    data = read_container(str(path), zarr_entries(path, request, notices), request)
    return replace(data, notices=(*data.notices, *notices))


def zarr_entries(
    path: Path, request: Request, notices: list[str] | None = None
) -> dict[str, Entry]:
    root, name = open_zarr(path), str(path)
    entry = partial(_entry, request, [] if notices is None else notices)
    if isinstance(root, zarr.Array):
        return {"": entry(root, name)}
    nodes = {"": root, **dict(root.members(None))}
    groups = {key: dict(node.attrs) for key, node in nodes.items() if isinstance(node, zarr.Group)}
    arrays = {key: entry(node, f"{name}/{key}") for key, node in nodes.items() if key not in groups}
    entries = assembled(name, arrays, groups)
    if "X" in entries and nodes.get("X/data", nodes["X"]).attrs.get(COMPLETE):
        grid = None if request.options.transpose else load_grid(root, name)
        entries["X"] = replace(entries["X"], companions=LABEL_ARRAYS, principal=True, grid=grid)
    return entries


def _entry(request: Request, notices: list[str], array: Any, name: str) -> Entry:
    attributes = dict(array.attrs)
    dimensions = getattr(array.metadata, "dimension_names", None)
    if "_ARRAY_DIMENSIONS" in attributes:  # Xarray in version 2, where the fill value means none
        dimensions = attributes["_ARRAY_DIMENSIONS"]
        if array.metadata.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif isinstance(fill := attributes.get("_FillValue"), str) and len(fill) == 12:
        attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
    named = tuple(dimensions) if dimensions and all(dimensions) else ()
    entry = Entry(array.shape, array.dtype, attributes=attributes, dimensions=named)
    if array.dtype.kind not in "biufc":
        return replace(entry, items=partial(_texts, array, name) if array.ndim == 1 else None)

    def stored() -> Stored:
        values = ZarrArray(array, name)
        # A run of zeros is usual in a vector, and Zarr does not write it.
        vector = array.ndim == 1 and not name.endswith("/data")
        if array.size and array.ndim:
            accepted = request.options.accept_absent_rows or vector
            found = check_chunks(
                values.files, accept_absent_rows=accepted, planning=request.planning
            )
            notices.extend([] if vector else found)
        return values

    return replace(entry, stored=stored)


def _texts(array: zarr.Array[Any], name: str, start: int, stop: int) -> Array:
    values = np.empty(stop - start, array.dtype)
    read_region(Chunks(array, name), (slice(start, stop),), values, Workspace())
    return as_text(values)


def save_grid(parent: zarr.Group, grid: Grid | None) -> None:
    if grid is None:
        return
    described = {"dimensions": list(grid.dimensions), "shape": list(grid.shape)}
    group = parent.create_group(GRID, attributes=described)
    for dimension, values in grid.coordinates.items():
        save_array(group, dimension, values, (dimension,))
    if grid.cells is not None:
        save_array(group, _CELLS, grid.cells, ("feature",))


def load_grid(parent: Any, name: str) -> Grid | None:
    if GRID not in parent:
        return None
    group = parent[GRID]
    arrays = {key: read_whole(array, f"{name}/{GRID}/{key}") for key, array in group.arrays()}
    arrays = {key: as_text(one) if one.dtype.kind == "T" else one for key, one in arrays.items()}
    cells = arrays.pop(_CELLS, None)
    return Grid(tuple(group.attrs["dimensions"]), tuple(group.attrs["shape"]), arrays, cells)
