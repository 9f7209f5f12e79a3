"""Writes NumPy's files: dense values as NPY; sparse ones, or a model's projection, as NPZ."""

import zipfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dimpipe.arrays.core import Array, Workspace
from dimpipe.arrays.points import as_dense
from dimpipe.base.affine import folded
from dimpipe.errors import JobError
from dimpipe.io.request import check_memory
from dimpipe.io.tables.export import table_of
from dimpipe.io.writers import Export
from dimpipe.io.writing import BAND_BYTES, as_matrix
from dimpipe.storage.csr import even_bands


def write_npy(export: Export, path: Path) -> tuple[int, int]:
    table = table_of(export, numbers=True)
    height = table.height()
    spans = ((start, min(start + height, table.length)) for start in range(0, table.length, height))
    with path.open("wb") as file:
        _write_array(file, table.shape, (as_matrix(table.columns(*at), "NPY").T for at in spans))
    return table.shape


def write_npz(export: Export, path: Path) -> tuple[int, int]:
    """What `scipy.sparse.save_npz` writes of a CSR array, uncompressed."""
    source = export.chosen_rows().source
    if source.density is None:
        raise JobError(f"{path.name}: NPZ is for sparse rows, and these are dense. Write an .npy.")
    indptr = np.append(0, np.cumsum(source.row_entries()))
    index_dtype = np.int32 if max(*source.shape, indptr[-1]) < 2**31 else np.int64
    small = {"format": b"csr", "shape": source.shape, "_is_array": True}
    bands, workspace = even_bands(indptr, BAND_BYTES // 16), Workspace()
    entries = {
        "data": (source.read_rows(rows, workspace).data for rows in bands),
        "indices": (
            source.read_rows(rows, workspace).indices.astype(index_dtype) for rows in bands
        ),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in (small | {"indptr": indptr.astype(index_dtype)}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, np.asarray(values))
        for name, parts in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write_array(file, (int(indptr[-1]),), parts)
    return source.shape


def write_projection(export: Export, path: Path) -> tuple[int, int]:
    """The steps, up to any that is named, as `rows @ matrix + offset`."""
    steps = export.chosen_steps()
    chain = folded(export.name, steps)
    rows, columns = chain.matrix.shape
    check_memory(f"{export.name}: a projection of {rows:,} x {columns:,}", 8 * rows * columns)
    first = next(iter(steps.values()))
    features = first.feature_labels()["feature"]
    with path.open("wb") as file:
        np.savez(
            file,
            matrix=as_dense(chain.matrix),
            offset=chain.offset,
            features=features if first.features.names is None else features.astype(str),
        )
    return rows, columns


def _write_array(file: IO[bytes], shape: tuple[int, ...], bands: Iterable[Array]) -> None:
    parts = map(np.ascontiguousarray, bands)
    first = next(parts)
    npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(first) | {"shape": shape})
    for part in chain([first], parts):
        file.write(part.reshape(-1).view(np.uint8).data)
