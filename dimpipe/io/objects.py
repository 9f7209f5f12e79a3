"""Objects in memory that carry names of their own. Each is read as its file would be."""

import sys
from typing import Any

from dimpipe.data.dataset import Dataset
from dimpipe.io.formats import resolve
from dimpipe.io.request import Request

FRAME = "frames:read_frame"

# The package and class of each, and its reader, which takes the object and a request.
_READERS: dict[tuple[str, str], str] = {
    ("pandas", "DataFrame"): FRAME,
    ("dask.dataframe", "DataFrame"): FRAME,
    ("polars", "DataFrame"): FRAME,
    ("polars", "LazyFrame"): FRAME,
    ("pyarrow", "Table"): FRAME,
    ("pyarrow", "RecordBatch"): FRAME,
    ("anndata", "AnnData"): "arrays.anndata_object:read_anndata",
    ("xarray", "DataArray"): "arrays.xarray:read_xarray",
    ("xarray", "Dataset"): "arrays.xarray:read_xarray",
}


def reader_of(x: Any) -> str | None:
    """Nothing is imported to find it: if a package is not loaded, `x` is not of its class."""
    for (package, name), reader in _READERS.items():
        if isinstance(x, getattr(sys.modules.get(package), name, ())):
            return reader
    return None


def read_object(x: Any, request: Request) -> Dataset:
    return resolve(str(reader_of(x)))(x, request)
