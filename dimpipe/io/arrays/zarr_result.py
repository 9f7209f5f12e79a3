"""The layout of our own stores, `data.zarr` and `convert`'s, and reading their tables back."""

from dataclasses import asdict
from typing import Any

import zarr

from dimpipe.data.schema import Category, Schema
from dimpipe.storage.zarr.source import read_whole
from dimpipe.storage.zarr.writing import save_array

OBS, VAR, STEPS = "obs", "var", "steps"
_SCHEMA = "schema"


def save_schema(parent: zarr.Group, schema: Schema) -> None:
    categories: Any = [asdict(category) for category in schema.categories]
    group = parent.create_group(_SCHEMA, attributes={"categories": categories})
    save_array(group, "type", schema.types, ("column",))
    save_array(group, "category", schema.category_of, ("column",))


def load_schema(parent: Any, name: str) -> Schema | None:
    if _SCHEMA not in parent:
        return None
    group = parent[_SCHEMA]
    types, category_of = (
        read_whole(group[key], f"{name}/{_SCHEMA}/{key}") for key in ("type", "category")
    )
    categories = tuple(map(Category.from_json, group.attrs["categories"]))
    return Schema(types.astype(object), category_of, categories)
