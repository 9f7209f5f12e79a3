"""`data.zarr`: the rows with their labels and annotations, laid out for Xarray."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import zarr

from dimpipe.data.dataset import Dataset
from dimpipe.engine.rows import write_rows
from dimpipe.io.arrays.zarr import read_zarr
from dimpipe.io.arrays.zarr_result import (
    LABEL_ARRAYS,
    OBS,
    STEPS,
    VAR,
    save_annotations,
    save_grid,
    save_schema,
)
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.io.tables.export import original_names
from dimpipe.storage.calls import CALLS_ATTRIBUTE, NO_CALL, Calls, narrow_form
from dimpipe.storage.paths import AnyPath, names_in, remove, zarr_store
from dimpipe.storage.zarr.stores import open_zarr
from dimpipe.storage.zarr.writing import consolidate, save_array

DATA = "data.zarr"

_CARRIED = "dimpipe_keep"


def save_rows(data: Dataset, path: AnyPath, step: str | None = None) -> None:
    """Store the last step's rows; or first, in a group that is laid out alike, an earlier one's."""
    group = zarr.open_group(zarr_store(path), mode="a", use_consolidated=False)
    if step is not None:
        group, path = group.require_group(STEPS).require_group(step), path / STEPS / step
    for name in names_in(path) - {"zarr.json", "X", STEPS}:  # left by a run that was cut off
        remove(path / name)
    _write_values(data, group)
    for label, name in LABEL_ARRAYS.items():
        if (values := getattr(data, label)) is not None:
            save_array(group, name, values, ("column" if label == "columns" else "row",))
    if data.ids is not None:
        group["X"].attrs["coordinates"] = LABEL_ARRAYS["ids"]
    if data.carried:
        group.attrs[_CARRIED] = list(data.carried)
    names = dict.fromkeys([*data.own_obs, *data.carried, *original_names(data)])
    save_annotations(group, OBS, data.obs.only(names), "row")
    save_annotations(group, VAR, data.var, "column")
    if data.schema is not None and data.has_stored_values:
        save_schema(group, data.schema)
    save_grid(group, data.grid)
    if step is None:
        consolidate(group)


def _write_values(data: Dataset, group: zarr.Group) -> None:
    """Columns that were only chosen keep their gaps, and genotypes stay a byte each."""
    if data.has_stored_values and isinstance(data.source, Calls):
        write_rows(replace(data, source=narrow_form(data.source)), group, "X")
        group["X"].attrs.update({CALLS_ATTRIBUTE: True, "missing_value": NO_CALL})
    else:
        write_rows(data.allowing_missing() if data.has_stored_values else data, group, "X")


def open_rows(path: AnyPath, steps: Sequence[str]) -> dict[str, Dataset]:
    """The stored rows of those among a job's steps that have any."""
    kept = names_in(path / STEPS)
    paths = {step: path / STEPS / step for step in steps if step in kept} | {steps[-1]: path}
    return {step: _open(one) for step, one in paths.items()}


def _open(path: AnyPath) -> Dataset:
    data = read_zarr(path, Request(Input.model_validate(str(path))))
    carried: Any = open_zarr(path).attrs.get(_CARRIED, ())
    return replace(data, carried=tuple(carried))
