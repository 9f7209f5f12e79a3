"""HDF5 files: plain, NetCDF-4, AnnData's `.h5ad`, 10x Genomics' `.h5` and MATLAB's version 7.3."""

import math
import posixpath
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.errors import DataError
from dimpipe.io.arrays.cf import text_of
from dimpipe.io.arrays.container import Variable
from dimpipe.io.arrays.hierarchy import assembled
from dimpipe.io.files import reading
from dimpipe.io.request import Request
from dimpipe.io.sparse.variables import compressed_variable
from dimpipe.storage.labels import as_text
from dimpipe.storage.stored import (
    INFLATING_RATE,
    Loaded,
    RawArray,
    Region,
    Stored,
    buffer_for,
    chunks_under,
    extent,
    reversed_axes,
)
from dimpipe.storage.zarr.encoding import inflated

# NetCDF-4 stores a dimension that has no coordinates as an empty dataset of this description.
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
# Before version 0.7, AnnData kept each of these as one array of records.
_OLD_FRAMES = ("obs", "var", "obsm", "raw.var")
_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
# Smaller chunks are left to h5py, since Python's work on each would outweigh what threads gain.
SMALLEST_INFLATED_CHUNK = 2**15


def hdf5_variables(path: Path, request: Request) -> dict[str, Variable]:
    arrays: dict[str, Variable] = {}
    groups: dict[str, dict[str, Any]] = {}

    def visit(key: str, node: Any) -> None:
        attributes = _attributes(node)
        bare = text_of(attributes.get("NAME", "")).startswith(_BARE_DIMENSION)
        if isinstance(node, h5py.Group):
            groups[key] = attributes
        elif key in _OLD_FRAMES and isinstance(node, h5py.Dataset) and node.dtype.names:
            groups[key] = {"_index": node.dtype.names[0]}
            arrays.update({f"{key}/{one}": _field(node, path, one) for one in node.dtype.names})
        elif isinstance(node, h5py.Dataset) and node.shape and not bare and key[0] != "#":
            variable = _variable(node, path, key, attributes)
            arrays[key] = (
                _from_matlab(variable, path, key) if "MATLAB_class" in attributes else variable
            )

    with reading(path, "HDF5 file", OSError, RuntimeError, KeyError), _open(path) as file:
        visit("", file)
        file.visititems(visit)
    for key, attributes in groups.items():
        if "MATLAB_sparse" in attributes and f"{key}/data" in arrays:
            data, rows, starts = (arrays.pop(f"{key}/{part}") for part in ("data", "ir", "jc"))
            shape = (attributes["MATLAB_sparse"], starts.shape[0] - 1)
            arrays[key] = compressed_variable(
                f"{path}/{key}", shape, data, rows, starts, by_rows=False
            )
    return assembled(str(path), arrays, groups)


def _open(path: Path, **options: Any) -> Any:
    return h5py.File(path, "r", locking=False, **options)


def _attributes(node: Any) -> dict[str, Any]:
    attributes = {}
    for key in node.attrs:
        with suppress(OSError, TypeError):  # of a type that h5py cannot show
            attributes[key] = node.attrs[key]
    return attributes


def _variable(node: Any, path: Path, key: str, attributes: dict[str, Any]) -> Variable:
    names = [posixpath.basename(axis[0].name) if len(axis) else axis.label for axis in node.dims]
    dimensions = tuple(names) if all(names) else ()
    variable = Variable(node.shape, node.dtype, attributes=attributes, dimensions=dimensions)
    if node.dtype.kind in "biufc":
        return replace(variable, stored=partial(_stored, path, key))
    if h5py.check_string_dtype(node.dtype):
        return replace(variable, items=partial(_texts, path.absolute(), key))
    return variable


def _field(node: Any, path: Path, field: str) -> Variable:
    """One field of an array of records."""
    kind, load = node.dtype[field], partial(_field_values, path.absolute(), node.name, field)
    if kind.base.kind in "biuf":
        return Variable(node.shape + kind.shape, kind.base, lambda: Loaded(load(0, None)))
    return Variable(node.shape, np.dtype(object), items=load)


def _field_values(path: Path, key: str, field: str, start: int, stop: int | None) -> Array:
    with _open(path) as file:
        values = file[key].fields(field)[start:stop]
    return values if values.dtype.kind in "biuf" else as_text(values.astype(bytes))


def _stored(path: Path, key: str) -> Stored:
    """A dataset of numbers. A contiguous one is read directly, without h5py's lock."""
    with _open(path) as file:
        dataset = file[key]
        holder = Path(dataset.file.filename)  # a link may have led to another file
        plain = dataset.id.get_type().equal(h5py.h5t.py_create(dataset.dtype))
        written = dataset.id.get_storage_size() > 0
        if plain and written and (offset := dataset.id.get_offset()) is not None:
            return RawArray(holder, offset, dataset.shape, dataset.dtype)
        return _Hdf5Array(dataset, holder, f"{path}/{key}", plain)


def _texts(path: Path, key: str, start: int, stop: int) -> Array:
    with _open(path) as file:
        texts = file[key].asstr("utf-8", "replace")
        return texts[start:stop] if file[key].ndim == 1 else texts[...].reshape(-1)[start:stop]


def _from_matlab(variable: Variable, path: Path, key: str) -> Variable:
    """A dataset as MATLAB sees it, with its axes reversed."""
    kind = text_of(variable.attributes["MATLAB_class"])
    if kind == "cell":
        return Variable(variable.shape[::-1], np.dtype(object), items=partial(_cells, path, key))
    if variable.attributes.get("MATLAB_empty") or kind == "char" or variable.stored is None:
        return Variable((0,), np.dtype(object))
    return Variable(variable.shape[::-1], variable.dtype, lambda: reversed_axes(_stored(path, key)))


def _cells(path: Path, key: str, start: int, stop: int) -> Array:
    def text(cell: Any) -> str:
        if cell.attrs.get("MATLAB_empty"):
            return ""
        if text_of(cell.attrs.get("MATLAB_class")) != "char":
            raise DataError(f"{path}/{key}: its cells are not text. Save it with cellstr.")
        return cell[...].astype("<u2").tobytes().decode("utf-16-le", "replace")

    with _open(path) as file:
        return np.array([text(file[at]) for at in file[key][...].reshape(-1)[start:stop]], object)


class _Hdf5Array(Stored):
    """A dataset that is read through h5py.

    h5py lets one thread in at a time, so large gzip chunks are fetched raw and inflated here, if
    the type is `plain`: laid out as NumPy's is.
    """

    def __init__(self, dataset: Any, path: Path, name: str, plain: bool) -> None:
        self.path, self.key, self.name = path.absolute(), dataset.name, name
        self.shape, self.dtype = dataset.shape, dataset.dtype.newbyteorder("=")
        self.chunks = dataset.chunks or (1, *self.shape[1:])
        layout = dataset.id.get_create_plist()
        self._filters = [layout.get_filter(at)[0] for at in range(layout.get_nfilters())]
        size = math.prod(self.chunks) * self.dtype.itemsize
        known = self._filters in ([_DEFLATE], [_SHUFFLE, _DEFLATE])
        self._inflates = (
            plain and known and dataset.dtype.isnative and size >= SMALLEST_INFLATED_CHUNK
        )
        self.decoding_bytes = 3 * size
        self.read_rate = INFLATING_RATE if self._filters else 3e9

    def read(self, region: Region, workspace: Workspace) -> Array:
        if self._inflates:
            values = buffer_for(region, self.chunks, self.dtype, workspace)
        else:
            values = workspace.array("tile", extent(region), self.dtype)
        try:
            with _open(self.path, rdcc_nbytes=0) as file:
                if values.size and self._inflates:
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
            if skipped:  # h5py knows the fill value, and which filters this chunk skipped
                parts = zip(corner, in_chunk, strict=True)
                stored = tuple(slice(edge + part.start, edge + part.stop) for edge, part in parts)
                out[in_region] = dataset[stored]
                continue
            size = math.prod(self.chunks) * self.dtype.itemsize
            raw = inflated(encoded, size)
            if _SHUFFLE in self._filters:
                raw = _unshuffled(raw.reshape(self.dtype.itemsize, -1))
            out[in_region] = raw.view(self.dtype).reshape(self.chunks)[in_chunk]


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
