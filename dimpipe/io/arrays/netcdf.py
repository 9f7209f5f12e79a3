"""NetCDF. In the classic format SciPy finds each variable, which is then read in place."""

import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from scipy.io import netcdf_file

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.data.cf import attribute
from dimpipe.engine.session import current
from dimpipe.errors import DataError
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.request import Request
from dimpipe.storage.paths import is_remote
from dimpipe.storage.ranges import read_range
from dimpipe.storage.scratch import ScratchFile
from dimpipe.storage.stored import RawArray, Region, Stored, WrappedArray, extent

_HEADER_LENGTHS = (2**18, 2**22, 2**26)
_HEADER_ERRORS = (ValueError, TypeError, IndexError, KeyError, OverflowError)

# What NetCDF stores where nothing was written, unless a variable declares its own. Bytes have
# such a value too, but NetCDF's guide says to read it as data.
_DEFAULT_FILLS = {
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "i2": -(2**15) + 1,
    "i4": -(2**31) + 1,
    "i8": -(2**63) + 2,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}


def netcdf_variables(path: Path, request: Request) -> dict[str, Variable]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"CDF\x05":
        raise DataError(f'{path} is in the CDF-5 format. Convert it with "nccopy -k nc4".')
    if not magic.startswith(b"CDF"):
        return _netcdf4_variables(path, request)
    try:
        return _remote_classic(path) if is_remote(path) else _classic(path, path)[0]
    except _HEADER_ERRORS as error:
        raise DataError(f"{path} is not a whole NetCDF file ({error}). Copy it again.") from None


def _netcdf4_variables(path: Path, request: Request) -> dict[str, Variable]:
    from dimpipe.io.arrays.hdf5 import hdf5_variables

    variables = hdf5_variables(path, request)
    for key, variable in variables.items():
        if variable.dtype == "S1" and len(variable.shape) == 2:
            texts = partial(_hdf5_texts, path.absolute(), key)
            variables[key] = _text_variable(variable, texts)
        else:
            attributes = _with_fill(variable.attributes, variable.dtype)
            variables[key] = replace(variable, attributes=attributes)
    return _at_full_length(variables)


def _with_fill(attributes: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    fill = _DEFAULT_FILLS.get(dtype.str[1:])
    # Read as unsigned, a signed fill lies in the middle of the range.
    applies = fill and attribute(attributes, "_Unsigned").lower() != "true"
    return {"_FillValue": fill, **attributes} if applies else dict(attributes)


def _at_full_length(variables: dict[str, Variable]) -> dict[str, Variable]:
    """In NetCDF-4 a variable ends at its last written record, but its dimension may go on."""

    def dimensions(key: str) -> list[str]:
        group, variable = posixpath.dirname(key), variables[key]
        is_scale = len(variable.shape) == 1 and "CLASS" in variable.attributes
        names = variable.dimensions or ((posixpath.basename(key),) if is_scale else ())
        return [posixpath.join(group, name) for name in names]

    lengths: dict[str, int] = {}
    for key, variable in variables.items():
        for name, size in zip(dimensions(key), variable.shape, strict=False):
            lengths[name] = max(size, lengths.get(name, 0))
    for key, variable in variables.items():
        shape = tuple(lengths[name] for name in dimensions(key))
        if shape > variable.shape and variable.stored and "_FillValue" in variable.attributes:
            fill = np.ravel(variable.attributes["_FillValue"])[0]
            padded = partial(_Padded, variable.stored, shape, fill)
            variables[key] = replace(variable, shape=shape, stored=padded)
    return variables


class _Padded(WrappedArray):
    def __init__(self, opener: Callable[[], Stored], shape: tuple[int, ...], fill: Any) -> None:
        super().__init__(opener())
        self.shape, self.fill = shape, fill

    def read(self, region: Region, workspace: Workspace) -> Array:
        ends = zip(region, self.inner.shape, strict=True)
        written = tuple(slice(min(part.start, end), min(part.stop, end)) for part, end in ends)
        if written == region:
            return self.inner.read(region, workspace)
        values = workspace.array("padded", extent(region), self.dtype)
        values[...] = self.fill
        values[tuple(map(slice, extent(written)))] = self.inner.read(written, workspace)
        return values


def _classic(path: Path, header: Any) -> tuple[dict[str, Variable], int]:
    """The variables of `path`, and the length of its header, from a file that has that header."""
    with netcdf_file(header, mmap=True) as file:
        return {key: _variable(path, file.variables[key]) for key in file.variables}, file.fp.tell()


def _remote_classic(url: Any) -> dict[str, Variable]:
    """SciPy maps a whole file but reads only its header, so it gets the start and then a hole."""
    stand_in, size = ScratchFile(current().scratch), url.stat().st_size
    for length in _HEADER_LENGTHS:
        with stand_in.path.open("wb") as file:
            file.write(read_range(url, 0, length))
            file.truncate(size)
        with suppress(*_HEADER_ERRORS if length < size else ()):
            variables, used = _classic(url, stand_in.path)
            if used <= length:
                return variables
    raise ValueError("its header does not end")


def _variable(path: Path, variable: Any) -> Variable:
    """A classic variable, located by its offset in SciPy's memory map of the file."""
    values, mapped = variable.data, variable.data
    while isinstance(mapped.base, np.ndarray):
        mapped = mapped.base
    offset = byte_bounds(values)[0] - byte_bounds(mapped)[0]
    record = values.strides[0] if variable.isrec else 0
    stored = partial(RawArray, path, offset, values.shape, values.dtype, record)
    described = Variable(
        values.shape,
        values.dtype,
        stored,
        attributes=_with_fill(variable._attributes, values.dtype),
        dimensions=variable.dimensions,
    )
    if values.dtype.kind == "S":
        return _text_variable(described, partial(_classic_texts, stored()))
    return described


def _text_variable(characters: Variable, items: Callable[[int, int], Array]) -> Variable:
    """A list of texts, each of which is stored as a row of characters."""
    return Variable(
        characters.shape[:1],
        np.dtype(object),
        items=items,
        attributes=characters.attributes,
        dimensions=characters.dimensions[:1],
    )


def _classic_texts(characters: RawArray, start: int, stop: int) -> Array:
    return _texts(characters.whole()[start:stop])


def _hdf5_texts(path: Path, key: str, start: int, stop: int) -> Array:
    from dimpipe.io.arrays.hdf5_array import open_dataset

    with open_dataset(path, key) as characters:
        return _texts(characters[start:stop])


def _texts(rows: Array) -> Array:
    return np.array([row.tobytes().rstrip(b"\0 ").decode(errors="replace") for row in rows], object)
