"""Our own stores, such as `data.zarr`: their tables, schema and grid, which Xarray can open."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dates import CF_UNITS, cf_attributes
from dimpipe.data.grid import Coordinate, Grid
from dimpipe.data.schema import Category, Schema
from dimpipe.io.arrays.variable import Variable, Variables
from dimpipe.storage.labels import as_text, in_bands, labels_from, mapped_labels, too_long
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.storage.zarr.source import read_span, read_whole
from dimpipe.storage.zarr.writing import save_array

LABEL_ARRAYS = {"columns": "column", "ids": "id", "target": "target", "groups": "groups"}
"""The array that holds each of a Dataset's labels."""
OBS, VAR, STEPS = "obs", "var", "steps"
_SCHEMA, _GRID, _CELLS = "schema", "grid", "feature_cell"
_ABOUT = "dimpipe_columns"


def with_tables(variables: Variables, root: Any, name: str, transpose: bool) -> dict[str, Variable]:
    """A store's variables, with the tables given to its matrix in place of their stored parts."""
    matrix = variables["X"]
    obs, var = (load_annotations(root, key, name) for key in (OBS, VAR))
    found = {key: one for key, one in variables.items() if "/" not in key}
    for key, table, length in zip((OBS, VAR), (obs, var), matrix.shape, strict=True):
        for column in table:  # so that it can be named as the target, or as a mask
            read = _AsLabels(table, column)
            found[f"{key}/{column}"] = Variable((length,), np.dtype(object), items=read)
    obs, var = (var, obs) if transpose else (obs, var)
    fields: dict[str, Any] = {"source_obs": obs, "own_obs": tuple(obs), "var": var}
    if not transpose:
        fields["schema"] = _load_schema(root, name)
        if grid := load_grid(root, name):
            fields["grid"] = grid
    found["X"] = replace(matrix, label_keys=LABEL_ARRAYS, is_main=True, fields=fields)
    return found


@dataclass(eq=False)
class _AsLabels:
    """Reads part of a table's column: numbers with NaN for a gap, or text with ""."""

    table: Annotations
    name: str

    @cached_property
    def _dtype(self) -> DType:
        """Every part must have the same type, so a gap anywhere makes floats of all integers."""
        column = self.table[self.name]
        dtype = (column.values if column.levels is None else column.levels).dtype
        if column.kind == "date" or dtype.kind not in "biuf":
            return np.dtype(object)
        if dtype.kind == "f" or not any(band.gaps().any() for band in column.bands()):
            return dtype
        rounds = any(too_long(_numbers(band)[~band.gaps()]) for band in column.bands())
        return np.dtype(object) if rounds else FLOAT64

    def __call__(self, start: int, stop: int) -> Array:
        band = self.table[self.name].select(slice(start, stop))
        if self._dtype.kind == "O":
            return np.where(band.gaps(), "", band.texts())
        numbers = _numbers(band).astype(self._dtype, copy=False)
        return np.where(band.gaps(), np.nan, numbers) if self._dtype.kind == "f" else numbers


def _numbers(band: Annotation) -> Array:
    return np.ma.getdata(band.values) if band.levels is None else band.levels[band.values]


def save_schema(parent: zarr.Group, schema: Schema) -> None:
    categories: Any = [asdict(category) for category in schema.categories]
    group = parent.create_group(_SCHEMA, attributes={"categories": categories})
    save_array(group, "type", schema.types, ("column",))
    save_array(group, "category", schema.category_of, ("column",))


def _load_schema(parent: Any, name: str) -> Schema | None:
    if _SCHEMA not in parent:
        return None
    group = parent[_SCHEMA]
    types, category_of = (
        read_whole(group[key], f"{name}/{_SCHEMA}/{key}") for key in ("type", "category")
    )
    categories = tuple(map(Category.from_json, group.attrs["categories"]))
    return Schema(types.astype(object), category_of, categories)


def save_annotations(parent: zarr.Group, key: str, table: Annotations, dimension: str) -> None:
    """Store a table as the group `key`, band by band. An empty one leaves no trace.

    A column is an array of its own name, if that is safe as a file's name. Dates are integers with
    CF units. Beside it are `NAME.levels` for a category, and `NAME.gaps` for integers or text with
    gaps. An attribute of the group lists the columns, with their names, kinds and attributes.
    """
    if not table:
        return
    group, columns, used = parent.create_group(key, overwrite=True), [], set()
    for number, (name, annotation) in enumerate(table.opened(table).items()):
        safe = (
            name.isidentifier() and name.isascii() and not name.startswith("__") and len(name) < 99
        )
        array = name if safe and name.lower() not in used else f"column-{number}"
        used.add(array.lower())
        about = {"name": name, "array": array, "kind": annotation.kind}
        columns.append(about | _save(group, array, annotation, dimension))
    group.attrs[_ABOUT] = columns


def _save(group: zarr.Group, key: str, annotation: Annotation, dimension: str) -> dict[str, Any]:
    values, dtype = annotation.values, annotation.values.dtype
    save_array(group, key, mapped_labels(_plain, values), (dimension,))
    if annotation.levels is not None:
        save_array(group, f"{key}.levels", annotation.levels, (f"{key}.level",))
    elif dtype.kind in "iuO" and any(_gaps(band).any() for band in in_bands(values)):
        save_array(group, f"{key}.gaps", mapped_labels(_gaps, values), (dimension,))
    if annotation.kind == "date":
        unit = np.datetime_data(dtype)[0] if dtype.kind == "M" else "s"
        if unit in CF_UNITS:
            group[key].attrs.update(cf_attributes(unit, annotation.attributes))
    return {"dtype": dtype.str, "attributes": dict(annotation.attributes)}


def _gaps(values: Array) -> Array:
    return Annotation(values).gaps()


def _plain(values: Array) -> Array:
    if values.dtype.kind == "O":
        return np.where(_gaps(values), "", values)
    return values.view(np.int64) if values.dtype.kind == "M" else np.ma.filled(values, 0)


def load_annotations(parent: Any, key: str, name: str) -> Annotations:
    """The table that `save_annotations` stored, if there is one. `name` is for messages."""
    if key not in parent:
        return Annotations()
    group = parent[key]
    columns = {about["name"]: about for about in group.attrs.get(_ABOUT, ())}
    kinds = {column: about["kind"] for column, about in columns.items()}
    return Annotations.lazy(kinds, partial(_load, group, columns, f"{name}/{key}"))


def _load(group: Any, columns: dict[str, Any], name: str, wanted: Any) -> dict[str, Annotation]:
    def chunks(key: str) -> Any:
        return Chunks(group[key], f"{name}/{key}") if key in group else None

    found = {}
    for column in wanted:
        about = columns[column]
        values, gaps, levels = (chunks(about["array"] + end) for end in ("", ".gaps", ".levels"))
        read = partial(_read_column, values, gaps, np.dtype(about["dtype"]))
        found[column] = Annotation(
            labels_from(read, values.array.shape[0]),
            levels and read_span(levels, 0, levels.array.shape[0]),
            about["attributes"],
        )
    return found


def _read_column(values: Chunks, gaps: Chunks | None, dtype: Any, start: int, stop: int) -> Array:
    stored = read_span(values, start, stop)
    if gaps is None:
        return stored.view(dtype) if dtype.kind == "M" else stored
    absent = read_span(gaps, start, stop)
    if dtype.kind == "O":
        return np.where(absent, np.array(None), stored)
    return np.ma.masked_array(stored, absent)


def save_grid(parent: zarr.Group, grid: Grid | None) -> None:
    if grid is None:
        return
    described: dict[str, Any] = {"dimensions": list(grid.dimensions), "shape": list(grid.shape)}
    described |= {
        "auxiliary": {name: list(one.dimensions) for name, one in grid.auxiliary.items()},
        "attributes": grid.attributes,
        "variables": list(grid.variables.items()),
    }
    group = parent.create_group(_GRID, attributes=described)
    for name, one in grid.auxiliary.items():
        save_array(group, name, one.values, one.dimensions)
    for dimension, values in grid.coordinates.items():
        save_array(group, dimension, values, (dimension,))
    if grid.cells is not None:
        save_array(group, _CELLS, grid.cells, ("feature",))


def load_grid(parent: Any, name: str) -> Grid | None:
    if _GRID not in parent:
        return None
    group = parent[_GRID]
    arrays = {key: read_whole(array, f"{name}/{_GRID}/{key}") for key, array in group.arrays()}
    arrays = {key: as_text(one) if one.dtype.kind == "T" else one for key, one in arrays.items()}
    cells = arrays.pop(_CELLS, None)
    about = group.attrs
    auxiliary = {
        key: Coordinate(tuple(dimensions), arrays.pop(key))
        for key, dimensions in about.get("auxiliary", {}).items()
    }
    described = about.get("attributes", {}), dict(about.get("variables", ()))
    shape = tuple(about["shape"])
    return Grid(tuple(about["dimensions"]), shape, arrays, cells, auxiliary, *described)
