"""The layout of our own stores, `data.zarr` and `convert`'s, and reading their tables back."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotations
from dimpipe.data.schema import Category, Schema
from dimpipe.io.arrays.variable import Variable, Variables
from dimpipe.io.arrays.zarr_annotations import load_annotations
from dimpipe.storage.labels import with_missing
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
            read = partial(_as_labels, table, column)
            found[f"{key}/{column}"] = Variable((length,), np.dtype(object), items=read)
    obs, var = (var, obs) if transpose else (obs, var)
    schema = None if transpose else _load_schema(root, name)
    fields = {"source_obs": obs, "own_obs": tuple(obs), "var": var, "schema": schema}
    found["X"] = replace(matrix, label_keys=LABEL_ARRAYS, is_main=True, fields=fields)
    return found


def _as_labels(table: Annotations, column: str, start: int, stop: int) -> Array:
    """Numbers with NaN for a gap, or text with ""."""
    band = table[column].select(slice(start, stop))
    if band.kind == "number":
        return with_missing(np.ma.getdata(band.values), band.gaps())
    if band.levels is not None and band.levels.dtype.kind in "biuf":
        return with_missing(band.levels[band.values], band.gaps())
    return np.where(band.gaps(), "", band.texts())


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
