"""Reads the values of one HDF5 dataset, however it is laid out and compressed."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from itertools import count
from operator import floordiv
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.errors import DataError, needs_extra
from dimpipe.io.files import reading
from dimpipe.storage.paths import is_remote
from dimpipe.storage.ranges import Span
from dimpipe.storage.stored import (
    INFLATING_RATE,
    Loaded,
    RawArray,
    Region,
    Stored,
    buffer_for,
    chunks_under,
    extent,
    is_narrow,
)
from dimpipe.storage.zarr.encoding import inflated

_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
# Smaller chunks are left to h5py, since Python's work on each would outweigh what threads gain.
SMALLEST_INFLATED_CHUNK = 2**15
# Narrow chunks are read in bands of about this many rows.
_COLUMN_ROWS = 2**17
LINKS_REMEDY = "Copy the files to a disk, or join them into one"


def open_hdf5(path: Any, spans: Sequence[Span] = (), **options: Any) -> Any:
    """Open a file to read. It is not locked, since many shared file systems have no locks.

    At a URL these `spans` are fetched first, since h5py would keep other threads waiting for them.
    """
    if is_remote(path):
        (raw := path.open("rb")).preload(spans)
        return h5py.File(raw, "r", **options)
    try:
        return h5py.File(path, "r", locking=False, **options)
    except OSError as error:
        if "already open for write" in str(error):
            raise DataError(
                f"{path} is being written, or its writer stopped without closing it. Wait for "
                'the writer, or clear the mark with "h5clear -s".'
            ) from None
        # HDF5 shares a file that this process has open, and insists on the same locking.
        if "locking" not in str(error):
            raise
    return h5py.File(path, "r", **options)


@contextmanager
def open_dataset(path: Path, key: str) -> Iterator[Any]:
    """A dataset, with the filters that it needs."""
    with reading(path, "HDF5 file", OSError, RuntimeError, KeyError), open_hdf5(path) as file:
        dataset, name = file[key], f"{path}/{key}"
        if not (dataset.is_virtual and is_remote(path)):  # which is refused later
            _load_filters(name, _filters(dataset, name))
        yield dataset


def stored_array(path: Path, key: str) -> Stored:
    """A dataset of numbers. A contiguous one is read directly, without h5py's lock."""
    with open_dataset(path, key) as dataset:
        return located(dataset, path, key)


def located(dataset: Any, path: Path, key: str) -> Stored:
    """`stored_array` for a dataset that is open, with any filters that it needs loaded."""
    file = h5py.h5i.get_file_id(dataset.id)  # a link may have led to another
    if not is_remote(path) and file.get_intent() & h5py.h5f.ACC_RDWR:  # this process is writing it
        h5py.h5f.flush(file)
    if is_remote(path) and (dataset.is_virtual or dataset.external):
        raise DataError(
            f"{path}/{key} lies in other files, which a URL does not lead to. {LINKS_REMEDY}."
        )
    if not dataset.shape:
        return Loaded(np.asarray(dataset[()]))
    holder = path if is_remote(path) else Path(os.fsdecode(file.name))
    plain = dataset.id.get_type().equal(h5py.h5t.py_create(dataset.dtype))
    written = dataset.chunks is None and dataset.id.get_storage_size() > 0
    if plain and written and (offset := dataset.id.get_offset()) is not None:
        return RawArray(holder, offset, dataset.shape, dataset.dtype)
    return _Hdf5Array(dataset, holder, f"{path}/{key}", plain)


def read_texts(path: Path, key: str, start: int, stop: int) -> Array:
    with open_dataset(path, key) as dataset:
        texts = dataset.asstr("utf-8", "replace")
        return texts[start:stop] if dataset.ndim == 1 else texts[...].reshape(-1)[start:stop]


def virtual_sources(dataset: Any) -> list[tuple[Path, str]]:
    """The file and key of each part of a virtual dataset, found where HDF5 looks for them."""
    if not dataset.is_virtual:
        return []
    layout, holder = dataset.id.get_create_plist(), Path(dataset.file.filename)
    prefix = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(holder.parent))
    folders = [*map(Path, filter(None, prefix.split(os.pathsep))), holder.parent, Path()]

    def find(name: str) -> Path:
        file = holder.absolute() if name == "." else Path(name.replace("%%", "%"))
        if file.is_absolute():
            places = [file, *(folder / file.name for folder in folders)]
        else:
            places = [folder / file for folder in folders]
        return next(filter(Path.is_file, places), places[0])

    sources = []
    for at in range(layout.get_virtual_count()):
        name, key = layout.get_virtual_filename(at), layout.get_virtual_dsetname(at)
        if "%b" not in name:
            sources.append((find(name), key.replace("%b", "0")))
            continue
        # A pattern stands for the parts that exist, numbered from 0.
        for block in map(str, count()):
            if not (file := find(name.replace("%b", block))).is_file():
                break
            sources.append((file, key.replace("%b", block)))
    return list(dict.fromkeys(sources))


def _filters_of_part(path: Path, key: str, whole: str) -> list[int]:
    """A part of a virtual dataset that is absent is refused, since HDF5 gives fill values."""
    if path.is_file():
        with open_hdf5(path) as file:
            if (part := file.get(key)) is not None:
                return _filters(part, whole)
    raise DataError(f'{whole} is made of "{key}" in {path}, which is not there. Restore it.')


def _filters(dataset: Any, name: str) -> list[int]:
    """The numbers of the filters that a dataset, or any part of a virtual one, is stored by."""
    if dataset.is_virtual:
        parts = [_filters_of_part(path, key, name) for path, key in virtual_sources(dataset)]
        return sorted(set().union(*parts))
    if dataset.chunks is None:
        return []
    layout = dataset.id.get_create_plist()
    return [layout.get_filter(at)[0] for at in range(layout.get_nfilters())]


def _load_filters(name: str, filters: list[int]) -> None:
    """Register zstd, Blosc, LZ4 and the like, if needed."""
    if all(map(h5py.h5z.filter_avail, filters)):
        return
    try:
        import_module("hdf5plugin")
    except ImportError:
        raise DataError(needs_extra(f"{name}, by the way it is compressed,", "codecs")) from None
    if lacking := [number for number in filters if not h5py.h5z.filter_avail(number)]:
        raise DataError(
            f"{name} is compressed by HDF5 filter {lacking[0]}, which is not installed. Set "
            "HDF5_PLUGIN_PATH to its folder, or write the file with gzip or zstd."
        )


class _Hdf5Array(Stored):
    """A dataset that is read through h5py.

    h5py lets one thread in at a time, so large gzip chunks are fetched raw and inflated here, if
    the type is `plain`: laid out as NumPy's is.
    """

    def __init__(self, dataset: Any, path: Path, name: str, plain: bool) -> None:
        self.path, self.key, self.name = path.absolute(), dataset.name, name
        self.shape, self.dtype = dataset.shape, dataset.dtype.newbyteorder("=")
        self.chunks = dataset.chunks or (1, *self.shape[1:])
        self._filters = _filters(dataset, name)
        size = math.prod(self.chunks) * self.dtype.itemsize
        known = not dataset.is_virtual and self._filters in ([_DEFLATE], [_SHUFFLE, _DEFLATE])
        self._inflates = (
            plain and known and dataset.dtype.isnative and size >= SMALLEST_INFLATED_CHUNK
        )
        self._chunked = dataset.chunks is not None
        self._narrow = len(self.shape) == 2 and is_narrow(self.chunks, self.shape, self.dtype)
        self.decoding_bytes = 3 * size
        self.read_rate = INFLATING_RATE if self._filters else 3e9

    def read(self, region: Region, workspace: Workspace) -> Array:
        if self._inflates or self._narrow:
            values = buffer_for(region, self.chunks, self.dtype, workspace)
        else:
            values = workspace.array("tile", extent(region), self.dtype)
        _load_filters(self.name, self._filters)  # this may be a new worker
        try:
            with open_hdf5(self.path, self._spans(region), rdcc_nbytes=0) as file:
                if values.size and self._inflates:
                    self._inflate(file[self.key], region, values)
                elif values.size and self._narrow:
                    self._read_columns(file[self.key], region, values)
                elif values.size:
                    file[self.key].read_direct(values, region)
        except (OSError, ValueError, RuntimeError) as error:
            if is_remote(self.path) and getattr(error, "errno", None):
                raise
            raise DataError(f"{self.name} is damaged ({error}). Copy it again.") from None
        return values

    def _spans(self, region: Region) -> list[Span]:
        """Where the chunks under a region lie, if the file is remote."""
        if not (is_remote(self.path) and self._chunked):
            return []
        parts = zip(region, self.chunks, strict=True)
        under = tuple(slice(part.start // size, -(-part.stop // size)) for part, size in parts)
        spans = _chunk_index(self.path, self.path.stat(), self.key)[under]
        return [(start, stop) for start, stop in spans.reshape(-1, 2).tolist()]

    def _read_columns(self, dataset: Any, region: Region, out: Array) -> None:
        """A chunk's columns at a time. HDF5 would scatter them into rows value by value."""
        height, width = self.chunks
        band = (max(_COLUMN_ROWS // height, 1) * height, width)
        for _, _, in_region in chunks_under(region, band):
            out[in_region] = dataset[_within(region, in_region)]

    def _inflate(self, dataset: Any, region: Region, out: Array) -> None:
        for position, in_chunk, in_region in chunks_under(region, self.chunks):
            corner = tuple(at * size for at, size in zip(position, self.chunks, strict=True))
            try:
                skipped, encoded = dataset.id.read_direct_chunk(corner)
            except (OSError, RuntimeError):  # never written
                skipped = True
            if skipped:  # h5py knows the fill value, and which filters this chunk skipped
                out[in_region] = dataset[_within(region, in_region)]
                continue
            size = math.prod(self.chunks) * self.dtype.itemsize
            raw = inflated(encoded, size)
            if _SHUFFLE in self._filters:
                raw = _unshuffled(raw.reshape(self.dtype.itemsize, -1))
            out[in_region] = raw.view(self.dtype).reshape(self.chunks)[in_chunk]


def _within(region: Region, part: Region) -> Region:
    """Where a part of a region lies in the whole array."""
    axes = zip(region, part, strict=True)
    return tuple(slice(whole.start + own.start, whole.start + own.stop) for whole, own in axes)


@lru_cache(16)
def _chunk_index(path: Any, version: Any, key: str) -> Array:
    """The start and stop of every chunk. HDF5 takes as long to find one as to list them all."""
    with open_hdf5(path) as file:
        dataset = file[key]
        chunks = dataset.chunks
        spans = np.zeros((*-(-np.array(dataset.shape) // chunks), 2), np.int64)

        def note(chunk: Any) -> None:
            position = tuple(map(floordiv, chunk.chunk_offset, chunks))
            spans[position] = chunk.byte_offset, chunk.byte_offset + chunk.size

        dataset.id.chunk_iter(note)
    return spans


def _unshuffled(planes: Array) -> Array:
    """Undo the shuffle filter, by interleaving planes of bytes. Shifts beat strided copies."""
    if len(planes) not in (2, 4, 8):
        return np.ascontiguousarray(planes.T)
    while len(planes) > 1:
        wider = planes[1::2].astype(f"<u{2 * planes.itemsize}")
        wider <<= 8 * planes.itemsize
        wider |= planes[::2]
        planes = wider
    return planes
