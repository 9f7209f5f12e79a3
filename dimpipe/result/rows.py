"""`data.zarr`: the rows and their labels, laid out for Xarray."""

from collections.abc import Sequence

import zarr

from dimpipe.data.dataset import Dataset
from dimpipe.engine.rows import write_rows
from dimpipe.io.arrays.zarr import LABEL_ARRAYS, read_zarr, save_grid
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.storage.paths import AnyPath, zarr_store
from dimpipe.storage.zarr.writing import consolidate, save_array

DATA = "data.zarr"


def save_rows(data: Dataset, path: AnyPath) -> None:
    group = zarr.open_group(zarr_store(path), mode="a", use_consolidated=False)
    write_rows(data, group, "X")
    for label, name in LABEL_ARRAYS.items():
        if (values := getattr(data, label)) is not None:
            save_array(group, name, values, ("column" if label == "columns" else "row",))
    if data.ids is not None:
        group["X"].attrs["coordinates"] = LABEL_ARRAYS["ids"]
    save_grid(group, data.grid)
    consolidate(group)


def open_rows(path: AnyPath, steps: Sequence[str]) -> dict[str, Dataset]:
    """The stored rows, by the names of their steps."""
    request = Request(Input.model_validate(str(path)))
    return {steps[-1]: read_zarr(path, request)}
