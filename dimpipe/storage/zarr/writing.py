"""Our own Zarr arrays: version 3, every chunk written, each with a checksum."""

import math
import uuid
import warnings
from functools import partial
from typing import Any

import numpy as np
import zarr
from numpy.typing import ArrayLike, DTypeLike
from zarr.codecs import Crc32cCodec, ZstdCodec

from dimpipe.arrays.core import Array
from dimpipe.registry import SUM_SPANS, resolve
from dimpipe.storage.labels import StoredLabels, is_long
from dimpipe.storage.stored import Region, chunks_under
from dimpipe.storage.zarr.chunks import COMPLETE, Chunks
from dimpipe.storage.zarr.encoding import bytes_of, checksum_of
from dimpipe.storage.zarr.staged import StagedStore
from dimpipe.units import MB

CHUNK_BYTES = 8 * MB
_TYPICAL_TEXT_BYTES, _LAZY_CELL_BYTES = 128, 32


def create_array(
    group: zarr.Group,
    name: str,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    chunks: tuple[int, ...],
    dimensions: tuple[str, ...],
    *,
    compress: bool = False,
    attributes: dict[str, Any] | None = None,
) -> zarr.Array[Any]:
    """A new array, uncompressed by default: computed floats hardly compress, and it is slow."""
    separator: Any = group.store.stage.separator if isinstance(group.store, StagedStore) else "/"
    return group.create_array(
        name,
        shape=shape,
        dtype=str if _is_text(dtype) else np.dtype(dtype),
        chunks=tuple(max(size, 1) for size in chunks),
        chunk_key_encoding={"name": "default", "separator": separator},
        dimension_names=dimensions,
        # Other readers then see a lost chunk as a hole, and not as zeros.
        fill_value=np.nan if np.dtype(dtype).kind == "f" else None,
        compressors=[ZstdCodec(level=1), Crc32cCodec()] if compress else [Crc32cCodec()],
        attributes={COMPLETE: True, **(attributes or {})},
        overwrite=True,
        config={"write_empty_chunks": True},
    )


def write_region(array: zarr.Array[Any], region: Region, values: Array) -> None:
    """Store whole chunks of one of our arrays. Raw ones go to disk without Zarr's three copies."""
    chunks = Chunks(array, "")
    if chunks.folder is None or chunks.encoding is None or chunks.encoding.compressor:
        array[region] = values
        return
    for position, in_chunk, in_region in chunks_under(region, chunks.shape):
        chunk = values[in_region]
        if chunk.shape != chunks.shape:
            chunk = np.full(chunks.shape, array.fill_value, array.dtype)
            chunk[in_chunk] = values[in_region]
        raw = bytes_of(np.ascontiguousarray(chunk, chunks.encoding.dtype))
        path = chunks.folder / chunks.key(position)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The draft has a unique name, as in Zarr: a worker presumed dead may still be writing.
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        try:
            with draft.open("wb") as file:
                file.write(raw.data)
                file.write(checksum_of(raw))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def save_array(group: zarr.Group, name: str, array: ArrayLike, dimensions: tuple[str, ...]) -> None:
    """Store an array a chunk at a time, so that no second copy is made.

    The workers store a long, lazy one.
    """
    values: Any = array if isinstance(array, StoredLabels) else np.asarray(array)
    text = _is_text(values.dtype)
    cell_bytes = _TYPICAL_TEXT_BYTES if text else values.dtype.itemsize
    if isinstance(values, StoredLabels):  # reading it takes an index for each cell, and copies
        cell_bytes = max(cell_bytes, _LAZY_CELL_BYTES)
    row_bytes = math.prod(values.shape[1:]) * cell_bytes
    height = max(1, CHUNK_BYTES // max(row_bytes, 1))
    chunks = (min(height, len(values)), *values.shape[1:]) if values.ndim else ()
    compress = values.dtype.kind != "f"
    stored = create_array(
        group, name, values.shape, values.dtype, chunks, dimensions, compress=compress
    )
    bands = [slice(at, at + height) for at in range(0, len(values), height)] if chunks else [...]
    store = partial(_store_band, stored, values)
    if isinstance(values, StoredLabels) and is_long(len(values)):
        resolve(SUM_SPANS)(store, bands)
    else:
        sum(map(store, bands))


def _store_band(stored: zarr.Array[Any], values: Any, band: Any) -> int:
    text = _is_text(values.dtype)
    stored[band] = values[band].astype(np.dtypes.StringDType()) if text else values[band]
    return 1


def consolidate(group: zarr.Group) -> None:
    """Gather the metadata into the root, without which Xarray warns on opening."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store, group.path)


def _is_text(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).kind in "OSTU"
