"""`obs` and `var` of a matrix, from the arrays beside it. None is read until it is asked for."""

import math
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.data.annotations import Annotation, Annotations, Kind
from dimpipe.data.cf import attribute, description
from dimpipe.io.arrays.cf import decoded_labels
from dimpipe.io.arrays.coordinates import Layout, has_scalar_time
from dimpipe.io.arrays.times import Clock
from dimpipe.io.arrays.variable import Variable, Variables
from dimpipe.storage.labels import labels_from, mapped_labels
from dimpipe.storage.stored import Stored

_Entries = dict[str, tuple[Kind, Callable[[], Annotation]]]
"""Each annotation's kind, and what opens it."""


def annotations_of(
    variables: Variables, layout: Layout, shape: tuple[int, int], transpose: bool, files: int
) -> dict[str, Any]:
    """The fields of a Dataset: `source_obs`, `own_obs` and `var`."""
    matrix, (height, width) = layout.variable, shape
    if len(variables) == 1 and not matrix.dimensions:
        return {}
    of_rows, of_columns = (matrix.var, matrix.obs) if transpose else (matrix.obs, matrix.var)
    own = _declared(variables, of_rows, height, files)
    var = _declared(variables, of_columns, width, files)
    for name, one in layout.of_rows.items():
        if name == layout.time:
            one = replace(one, attributes={**one.attributes, "axis": "T"})
        own[name] = _kind(one), partial(_along_rows, one, height, files)
    for name, one in layout.of_columns.items():
        var[name] = _kind(one), partial(_on_grid, one, layout.dimensions)
    for variable, about in layout.quantity.items():
        for name, text in {"variable": variable, "units": about.get("units")}.items():
            if text:
                var.setdefault(name, ("category", partial(Annotation.constant, text, width)))
    others: _Entries = {}
    if not (matrix.obs or matrix.var or matrix.label_keys):
        others, of_columns_too = _inferred(variables, layout, shape, files)
        var |= of_columns_too
    return {"source_obs": _table(own | others), "own_obs": tuple(own), "var": _table(var)}


def _declared(variables: Variables, keys: Mapping[str, str], length: int, files: int) -> _Entries:
    return {
        name: (_kind(one), partial(annotation_of, one, files))
        for name, key in keys.items()
        if (one := variables.get(key)) is not None and one.length == length
    }


def _inferred(
    variables: Variables, layout: Layout, shape: tuple[int, int], files: int
) -> tuple[_Entries, _Entries]:
    """The other arrays with a value for each row, and those with one for each column."""
    obs: _Entries = {}
    var: _Entries = {}
    named, dimensions = layout.variable.dimensions, layout.dimensions
    for key, one in sorted(variables.items(), key=lambda item: item[0].count("/")):
        name = posixpath.basename(key)
        if key == layout.key or name in layout.coordinates or one.dtype.kind == "c":
            continue
        if layout.row_axis is None and one.dtype.kind == "f" and has_scalar_time(variables, key):
            continue  # another field of that day says nothing lasting of the cells
        name = key if name in obs or name in var else name
        if named and (one.dimensions or "_Netcdf4Dimid" in one.attributes):
            # Dimensions tell a vector of 12 months from one of 12 longitudes.
            sizes = tuple(dimensions.get(dimension) for dimension in one.dimensions)
            if one.dimensions == (layout.row_dimension,) and one.length == shape[0]:
                obs[name] = _kind(one), partial(annotation_of, one, files)
            elif sizes and sizes == one.shape and (one.stored or one.length):
                var[name] = _kind(one), partial(_on_grid, one, dimensions)
        elif one.length in shape:
            table = obs if one.length == shape[0] else var
            table[name] = _kind(one), partial(annotation_of, one, files)
    return obs, var


def _table(entries: _Entries) -> Annotations:
    kinds = {name: kind for name, (kind, _) in entries.items()}
    return Annotations.lazy(kinds, partial(_opened, entries))


def _opened(entries: _Entries, names: Sequence[str]) -> dict[str, Annotation]:
    return {name: entries[name][1]() for name in names}


def _kind(vector: Variable) -> Kind:
    kind = vector.dtype.kind
    if kind == "b" or (kind == "O" and vector.annotation is not None):
        return "category"
    if kind in "iuf":
        return "number" if Clock.of(vector.attributes, np.empty(0)) is None else "date"
    return "date" if kind == "M" else "text"


def annotation_of(variable: Variable, files: int = 1) -> Annotation:
    """An array's values, flattened and decoded. A long vector stays on disk."""
    if variable.annotation is not None:
        return variable.annotation()
    about, size = description(variable.attributes), math.prod(variable.shape)
    if variable.items is not None:
        items = labels_from(variable.items, size, files)
        return Annotation.of(mapped_labels(partial(_typed, variable.dtype), items), **about)
    if variable.length:
        stored = labels_from(partial(_span, variable.open()), size, files)
    else:
        stored = variable.open().whole().reshape(-1)
    numbers = mapped_labels(partial(decoded_labels, variable.attributes), stored)
    dated = " since " in attribute(variable.attributes, "units")
    if not dated or (clock := Clock.of(variable.attributes, numbers[[0, -1]])) is None:
        return Annotation.of(numbers, **about)
    del about["units"]
    return Annotation(mapped_labels(clock.dates, numbers), None, about | clock.attributes)


def _span(vector: Stored, start: int, stop: int) -> Array:
    """Part of a vector, which MATLAB keeps as a row or as a column."""
    region = tuple(slice(start, stop) if size > 1 else slice(0, 1) for size in vector.shape)
    return vector.read(region, Workspace()).reshape(-1)


def _typed(dtype: DType, items: Array) -> Array:
    if dtype.kind == "M":
        return items.astype(str).astype(dtype)
    return np.where(items == "", np.array(None), items) if items.dtype.kind == "O" else items


def _along_rows(coordinate: Variable, height: int, files: int) -> Annotation:
    found = annotation_of(coordinate, files)
    return found if coordinate.shape else found.select(np.zeros(height, np.intp))


def _on_grid(variable: Variable, dimensions: Mapping[str, int]) -> Annotation:
    """An array over some of a grid's dimensions, with its value in each cell."""
    cells = np.indices(tuple(dimensions.values()), sparse=True)
    along = dict(zip(dimensions, cells, strict=True))
    positions = np.arange(math.prod(variable.shape)).reshape(variable.shape)
    positions = positions[tuple(along[name] for name in variable.dimensions)]
    return annotation_of(variable).select(
        np.broadcast_to(positions, tuple(dimensions.values())).reshape(-1)
    )
