"""`data.zarr`: the rows and their labels, laid out for Xarray."""

import zarr

from dimpipe.data.dataset import Dataset
from dimpipe.engine.rows import write_rows
from dimpipe.io.arrays.zarr import LABEL_ARRAYS, save_grid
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
