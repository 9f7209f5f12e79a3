"""NetCDF. In the classic format SciPy finds each variable, which is then read in place."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from scipy.io import netcdf_file

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError
from dimpipe.io.arrays.container import Variable
from dimpipe.io.request import Request
from dimpipe.storage.stored import RawArray

# NetCDF's fill value for floats that were never written, unless a variable declares its own.
_DEFAULT_FILL = {"_FillValue": 9.969209968386869e36}


def netcdf_variables(path: Path, request: Request) -> dict[str, Variable]:
    variables = _variables(path, request)
    for key, variable in variables.items():
        if variable.dtype.kind == "f":
            variables[key] = replace(variable, attributes={**_DEFAULT_FILL, **variable.attributes})
    return variables


def _variables(path: Path, request: Request) -> dict[str, Variable]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"CDF\x05":
        raise DataError(f'{path} is in the CDF-5 format. Convert it with "nccopy -k nc4".')
    if not magic.startswith(b"CDF"):
        from dimpipe.io.arrays.hdf5 import hdf5_variables

        return hdf5_variables(path, request)
    try:
        with netcdf_file(path, mmap=True) as file:
            return {key: _variable(path, file.variables[key]) for key in file.variables}
    except (ValueError, TypeError, IndexError, KeyError, OverflowError) as error:
        raise DataError(f"{path} is not a whole NetCDF file ({error}). Copy it again.") from None


def _variable(path: Path, variable: Any) -> Variable:
    """A classic variable, located by its offset in SciPy's memory map of the file."""
    values, mapped = variable.data, variable.data
    while isinstance(mapped.base, np.ndarray):
        mapped = mapped.base
    offset = byte_bounds(values)[0] - byte_bounds(mapped)[0]
    record = values.strides[0] if variable.isrec else 0
    stored = partial(RawArray, path, offset, values.shape, values.dtype, record)
    if values.dtype.kind == "S":  # a text is a row of characters
        return Variable(values.shape[:1], np.dtype(object), items=partial(_texts, stored()))
    attributes = dict(variable._attributes)
    return Variable(
        values.shape, values.dtype, stored, attributes=attributes, dimensions=variable.dimensions
    )


def _texts(characters: RawArray, start: int, stop: int) -> Array:
    rows = characters.whole()[start:stop]
    return np.array([row.tobytes().rstrip(b"\0 ").decode(errors="replace") for row in rows], object)
