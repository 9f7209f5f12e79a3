"""HDF5 datasets. The library lets one thread in at a time, so common layouts go around it."""

import math
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.errors import DataError
from dimpipe.storage.stored import (
    INFLATING_RATE,
    RawArray,
    Region,
    Stored,
    buffer_for,
    chunks_under,
    extent,
)
from dimpipe.storage.zarr.encoding import inflated

_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
# For smaller chunks, Python's work on each would outweigh what threads gain.
_SMALLEST_OWN_CHUNK = 2**15


def open_dataset(dataset: Any, name: str) -> Stored:
    path = Path(dataset.file.filename)  # a link may have led to another file
    plain = dataset.id.get_type().equal(h5py.h5t.py_create(dataset.dtype))
    stored = dataset.id.get_storage_size() > 0
    if plain and stored and (offset := dataset.id.get_offset()) is not None:
        return RawArray(path, offset, dataset.shape, dataset.dtype)
    return _Dataset(dataset, path, name, plain)


class _Dataset(Stored):
    def __init__(self, dataset: Any, path: Path, name: str, plain: bool) -> None:
        self.path, self.key, self.name = path.absolute(), dataset.name, name
        self.shape, self.dtype = dataset.shape, dataset.dtype.newbyteorder("=")
        self.chunks = dataset.chunks or (1, *self.shape[1:])
        layout = dataset.id.get_create_plist()
        self._filters = [layout.get_filter(at)[0] for at in range(layout.get_nfilters())]
        size = math.prod(self.chunks) * self.dtype.itemsize
        known = self._filters in ([_DEFLATE], [_SHUFFLE, _DEFLATE])
        self._own = plain and known and dataset.dtype.isnative and size >= _SMALLEST_OWN_CHUNK
        self.decoding_bytes = 3 * size
        self.read_rate = INFLATING_RATE if self._filters else 3e9

    def read(self, region: Region, workspace: Workspace) -> Array:
        if self._own:
            values = buffer_for(region, self.chunks, self.dtype, workspace)
        else:
            values = workspace.array("tile", extent(region), self.dtype)
        try:
            with h5py.File(self.path, "r", locking=False, rdcc_nbytes=0) as file:
                if values.size and self._own:
                    self._inflate(file[self.key], region, values)
                elif values.size:
                    file[self.key].read_direct(values, region)
        except (OSError, ValueError, RuntimeError) as error:
            raise DataError(
                f"{self.name} is damaged, or compressed by a filter that h5py lacks ({error}). "
                "Copy it again, or write it with gzip."
            ) from None
        return values

    def _inflate(self, dataset: Any, region: Region, out: Array) -> None:
        for position, in_chunk, in_region in chunks_under(region, self.chunks):
            corner = tuple(at * size for at, size in zip(position, self.chunks, strict=True))
            try:
                skipped, encoded = dataset.id.read_direct_chunk(corner)
            except (OSError, RuntimeError):  # never written
                skipped = True
            if skipped:
                out[in_region] = dataset[
                    tuple(
                        slice(edge + part.start, edge + part.stop)
                        for edge, part in zip(corner, in_chunk, strict=True)
                    )
                ]
                continue
            size = math.prod(self.chunks) * self.dtype.itemsize
            raw = inflated(encoded, size)
            if _SHUFFLE in self._filters:
                raw = _unshuffled(raw.reshape(self.dtype.itemsize, -1))
            out[in_region] = raw.view(self.dtype).reshape(self.chunks)[in_chunk]


def _unshuffled(planes: Array) -> Array:
    """Interleaves the values' first bytes, their second and so on; shifts beat strided copies."""
    if len(planes) not in (2, 4, 8):
        return np.ascontiguousarray(planes.T)
    while len(planes) > 1:
        wider = planes[1::2].astype(f"<u{2 * planes.itemsize}")
        wider <<= 8 * planes.itemsize
        wider |= planes[::2]
        planes = wider
    return planes
