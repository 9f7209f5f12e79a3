"""A table of annotations as a Zarr group, which Xarray can open."""

from functools import partial
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dates import CF_UNITS, cf_attributes
from dimpipe.storage.labels import in_bands, labels_from, mapped_labels
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.storage.zarr.source import read_span
from dimpipe.storage.zarr.writing import save_array

_ABOUT = "dimpipe_columns"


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
