"""The layout of our own stores, `data.zarr` and `convert`'s, and reading their tables back."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.schema import Category, Schema
from dimpipe.io.arrays.variable import Variable, Variables
from dimpipe.io.arrays.zarr_annotations import load_annotations
from dimpipe.storage.labels import too_long
from dimpipe.storage.zarr.source import read_whole
from dimpipe.storage.zarr.writing import save_array

LABEL_ARRAYS = {"columns": "column", "ids": "id", "target": "target", "groups": "groups"}
"""The array that holds each of a Dataset's labels."""
OBS, VAR, STEPS = "obs", "var", "steps"
_SCHEMA = "schema"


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
    schema = None if transpose else _load_schema(root, name)
    fields = {"source_obs": obs, "own_obs": tuple(obs), "var": var, "schema": schema}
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
