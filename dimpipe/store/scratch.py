"""Temporary Zarr stores that last as long as something refers to them."""

import shutil
import tempfile
import weakref
from pathlib import Path

import zarr

from dimpipe.numerics.arrays import DType
from dimpipe.store.writing import create_array
from dimpipe.store.zarr_source import ZarrSource


def scratch_source(
    parent: Path | None, name: str, shape: tuple[int, int], dtype: DType, chunks: tuple[int, int]
) -> ZarrSource:
    """An empty matrix in a new folder under `parent`, or under the system's temporary folder."""
    folder = tempfile.mkdtemp(prefix="dimpipe-", dir=parent)
    array = create_array(zarr.create_group(folder), "X", shape, dtype, chunks, ("row", "column"))
    source = ZarrSource(array, name)
    weakref.finalize(source, shutil.rmtree, folder, ignore_errors=True)
    return source
