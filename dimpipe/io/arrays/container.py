"""Chooses a matrix and its labels among named arrays, whatever file they are in."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, listing, suggestion
from dimpipe.io.arrays.annotations import annotations_of
from dimpipe.io.arrays.cf import coding_of, has_stale_range, needs_no_decoding
from dimpipe.io.arrays.choosing import check_readable, choose_matrix, with_usual_features
from dimpipe.io.arrays.coordinates import Layout
from dimpipe.io.arrays.variable import Variable, Variables
from dimpipe.io.columns import (
    check_stored_integers,
    lookup_of,
    option_name,
    select_from_matrix,
    whole_if_possible,
)
from dimpipe.io.options import LabelFile
from dimpipe.io.request import Request, spare_memory
from dimpipe.storage.calls import CALLS_ATTRIBUTE, Calls
from dimpipe.storage.flat import Coding, decoded, flat_source
from dimpipe.storage.labels import StoredLabels, as_text, in_bands, is_long
from dimpipe.storage.scratch import Unparsed
from dimpipe.storage.source import Source
from dimpipe.storage.stored import OneRow, Permuted


def read_container(name: str, variables: Variables, request: Request) -> Dataset:
    """The matrix among some variables, with its labels. A lone unnamed array has the key ""."""
    key, notices = choose_matrix(name, variables, request)
    transpose = request.options.transpose
    layout = Layout.of(variables, key, transpose)
    stored = _source(layout, f"{name}/{key}" if key else name, request)
    data = _decoded(stored, layout.variable, request)
    fields = _own_labels(variables, layout, data.shape, request)
    fields |= annotations_of(variables, layout, data.shape, transpose, request.files)
    data = replace(data, **{**fields, **layout.variable.fields})
    in_matrix = {}
    for label, wanted in request.own_labels.items():
        if (found := _vector(variables, wanted, data.shape[0])) is not None:
            values = found.values(request.files)
            data = data.labelled(label, values if label == "ids" else _label(values, request.files))
        elif lookup_of(data).find(wanted) or len(variables) == 1:
            in_matrix[label] = wanted
        elif label not in request.optional:
            raise _no_vector(name, variables, wanted, option_name(label), data.shape[0])
    lookup = replace(lookup_of(data), mask=partial(_mask, name, variables, data.shape[1]))
    data = select_from_matrix(data, request, in_matrix, lookup)
    for annotation, level in layout.variable.usual.items():
        data = with_usual_features(data, annotation, level, request)
    notices += check_stored_integers(data, stored)
    return data.with_notices(*notices)


def read_label_vectors(file: LabelFile, label: str, variables: Variables) -> tuple[Any, Any, str]:
    """The values in a container of labels, its ids if it has any, and the values' key."""
    for key in (file.column, file.id):
        check_readable(file.path, variables, key or "")
    vectors = {key: variable for key, variable in variables.items() if variable.length}
    others = [key for key in vectors if key != file.id]
    if not others:
        raise DataError(f"{file.path} holds no list of plain numbers or text. Save one in it.")
    if not file.column and len(others) > 1:
        raise DataError(f'{file.path} holds {listing(others)}. Name one as its "column".')
    column = file.column or others[0]
    for key in (column, file.id):
        if key is not None and key not in vectors:
            raise DataError(f'{file.path} has no array "{key}". {suggestion(key, vectors)}')
    values = vectors[column].values()
    ids = None if file.id is None else vectors[file.id].values()
    if ids is not None and len(ids) != len(values):
        raise DataError(f'{file.path}: "{column}" and "{file.id}" differ in length. Correct them.')
    return values if label == "ids" else _label(values, 1), ids, column


def _source(layout: Layout, name: str, request: Request) -> Source:
    variable = layout.variable
    one_row = layout.row_axis is None
    axes = (layout.row_axis or 0, *(axis + one_row for axis in layout.column_axes))
    if variable.flat is not None:
        return variable.flat(axes, name)
    if variable.sparse is not None:
        return variable.sparse(request)
    if variable.stored is None:
        raise DataError(
            f'{name}: expected numbers, found {variable.dtype}. Choose another "array".'
        )
    if variable.packed and variable.shape and request.skips(size := math.prod(variable.shape)):
        rows = variable.shape[axes[0]]
        return Unparsed(name, (rows, size // rows), variable.dtype)
    values = request.for_many_passes(variable.stored())
    if one_row:
        values = OneRow(values)
    return flat_source(values if list(axes) == sorted(axes) else Permuted(values, axes), name)


def _decoded(source: Source, variable: Variable, request: Request) -> Dataset:
    """The stored numbers, decoded by their CF attributes and the user's `missing_values`."""
    if not (variable.attributes or request.options.missing_values):
        return Dataset(source)
    coding, notices = coding_of(variable.attributes, variable.dtype), []
    if variable.attributes.get(CALLS_ATTRIBUTE) and source.dtype == np.int8:
        source, coding = Calls(source), Coding()
    # The search reads all of it, which pays only if the passes do too, from the system's cache.
    whole = not (request.planning or request.once or request.options.where)
    searched = whole and coding.missing and source.nbytes * request.files <= spare_memory()
    if searched and needs_no_decoding(coding, source):
        coding = Coding()
    if has_stale_range(coding, source):
        coding = replace(coding, valid=Coding().valid)
        notices.append(f"{source.name}: its valid range is ignored, as most values lie outside it.")
    source = decoded(decoded(source, coding), Coding(request.options.missing_numbers))
    return Dataset(source, notices=tuple(notices))


def _own_labels(
    variables: Variables, layout: Layout, shape: tuple[int, int], request: Request
) -> dict[str, Any]:
    """What the file itself says of the rows and columns, as fields of a Dataset."""
    variable, (grid, columns) = layout.variable, layout.grid()
    if grid is not None and request.options.array and request.wanted and request.wanted.grid:
        # To name the array of new rows is to say that it stands for the model's.
        names = zip(request.wanted.grid.variables, grid.variables.values(), strict=False)
        grid = replace(grid, variables=dict(names))
    labels = {"ids": layout.ids(), "grid": grid, "columns": columns}
    swap = {"ids": "columns", "columns": "ids"}
    for label, other in variable.label_keys.items():
        role = swap.get(label) if request.options.transpose else label
        length = shape[1] if role == "columns" else shape[0]
        if role and other in variables and variables[other].length == length:
            labels[role] = variables[other].values(request.files)
    if labels.get("columns") is not None:
        labels["columns"] = as_text(np.asarray(labels["columns"]))
    for label in {"target", "groups"} & set(labels):
        labels[label] = _label(labels[label], request.files)
    return labels


def _label(values: Any, files: int) -> Any:
    """A target or groups, in memory unless long. Equal texts then share one string."""
    if isinstance(values, StoredLabels) and is_long(len(values) * files):
        return values
    if values.dtype.kind != "O":
        return whole_if_possible(np.asarray(values))
    shared: dict[str, str] = {}
    texts = (shared.setdefault(text, text) for band in in_bands(values) for text in band.tolist())
    return np.fromiter(texts, object, len(values))


def _vector(variables: Variables, wanted: str, length: int) -> Variable | None:
    """A vector of this length, by its key or the end of it: `obs/cluster` or `cluster`."""
    keys = [wanted.strip("/"), *sorted((k for k in variables if k.endswith(f"/{wanted}")), key=len)]
    keys.append(wanted.replace(".", "/"))  # as MATLAB writes a field
    return next(
        (variables[k] for k in keys if k in variables and variables[k].length == length), None
    )


def _no_vector(name: str, variables: Variables, wanted: str, option: str, rows: int) -> DataError:
    if wanted in variables:
        check_readable(name, variables, wanted)
        return DataError(
            f'{name}: "{wanted}" has shape {variables[wanted].shape}, but "{option}" needs one '
            f'value for each of {rows:,} rows. If samples are columns, set "transpose: true".'
        )
    fitting = [key for key, variable in variables.items() if variable.length == rows]
    return DataError(
        f'{name} has no array "{wanted}" for "{option}". {suggestion(wanted, fitting)}'
    )


def _mask(name: str, variables: Variables, width: int, wanted: str) -> Array | None:
    """A stored mask of the columns: a vector, or a map with a cell for each."""
    variable = _vector(variables, wanted, width)
    if variable is None:
        cells = variables.get(wanted)
        if cells is None or cells.stored is None or math.prod(cells.shape) != width:
            return None
        variable = replace(cells, shape=(width,))
    values = np.asarray(variable.values())
    if values.dtype.kind == "O" or not np.isin(values, (0, 1)).all():
        raise DataError(f'{name}: "{wanted}" is no mask of true and false. Choose another.')
    return values == 1
