"""An Xarray DataArray or Dataset, described as the variables of the file that it would write."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.data.dataset import Dataset
from dimpipe.io.arrays.cf import LIMITS
from dimpipe.io.arrays.container import read_container
from dimpipe.io.arrays.coordinates import UNNAMED
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.beside import read_side_by_side
from dimpipe.io.request import Request
from dimpipe.storage.dask_source import DaskSource
from dimpipe.storage.labels import as_text
from dimpipe.storage.source import MemorySource, Source
from dimpipe.storage.stored import Loaded, Region, Stored


def read_xarray(x: Any, request: Request) -> Dataset:
    import xarray

    if isinstance(x, xarray.DataArray):
        named = isinstance(x.name, str) and x.name and x.name not in x.coords
        x = x.to_dataset(name=x.name if named else UNNAMED)
    # A MultiIndex has no form in a file, but its levels are coordinates.
    x = x.reset_index([name for name, index in x.indexes.items() if _stacked(x, name, index)])
    variables = {str(name): _coordinate(name, one.variable) for name, one in x.coords.items()}
    for name, one in x.data_vars.items():
        listed = " ".join(map(str, one.coords))
        variable = _values(one.variable) if _is_numbers(one) else _coordinate(name, one.variable)
        attributes = {**variable.attributes, "coordinates": listed}
        variables[str(name)] = replace(variable, attributes=attributes)
    read = partial(read_container, "X", variables)
    several = isinstance(request.options.array, list)
    data = read_side_by_side(request, read) if several else read(request)
    data.source.name = data.source.name.removesuffix(f"/{UNNAMED}")
    return data


def _stacked(x: Any, name: Hashable, index: Any) -> bool:
    return name in x.dims and index.nlevels > 1


def _is_numbers(array: Any) -> bool:
    return isinstance(array.dtype, np.dtype) and array.dtype.kind in "biufc"


def _values(array: Any) -> Variable:
    attributes = dict(array.attrs)
    scale, offset = array.encoding.get("scale_factor", 1), array.encoding.get("add_offset", 0)
    if (scale, offset) != (1, 0):
        _unpack_limits(attributes, scale, offset)
    variable = Variable(
        array.shape,
        array.dtype,
        partial(_Indexed, array),
        attributes=attributes,
        dimensions=tuple(map(str, array.dims)),
    )
    held = array.chunks is not None or isinstance(array._data, np.ndarray)
    return replace(variable, flat=partial(_flat, array.data)) if held else variable


def _unpack_limits(attributes: dict[str, Any], scale: float, offset: float) -> None:
    """Xarray unpacks the values, but leaves their valid range in stored integers."""
    given = {key: np.ravel(attributes[key]) for key in LIMITS if key in attributes}
    if not given or any(limit.dtype.kind not in "iu" for limit in given.values()):
        return
    ends = [given.get("valid_min", [-np.inf])[0], given.get("valid_max", [np.inf])[0]]
    if len(given.get("valid_range", ())) == 2:
        ends = list(given["valid_range"])
    # Half a step outside, so that rounding cannot exclude a limit itself.
    attributes["valid_range"] = np.sort(np.add(ends, [-0.5, 0.5]) * scale + offset)


def _flat(array: Any, axes: tuple[int, ...], name: str) -> Source:
    """An array with these axes as one matrix. One more axis than it has makes it one row."""
    turned = (array if len(axes) == array.ndim else array[np.newaxis]).transpose(axes)
    if turned.ndim > 2:
        turned = turned.reshape(turned.shape[0], math.prod(turned.shape[1:]))
    if not isinstance(turned, np.ndarray):
        return DaskSource(turned, name)
    turned = turned.astype(turned.dtype.newbyteorder("="), copy=False)
    return MemorySource(turned, name, owned=not np.may_share_memory(turned, array))


def _coordinate(name: Hashable, array: Any) -> Variable:
    import xarray
    from xarray.coders import CFDatetimeCoder, CFTimedeltaCoder

    if array.dtype.kind in "MmO" or not isinstance(array.dtype, np.dtype):
        # Plain NumPy values in place of pandas' types, so that a time with a zone is in UTC.
        plain = f"M8[{array.dtype.unit}]" if hasattr(array.dtype, "tz") else None
        array = xarray.Variable(array.dims, np.asarray(array.data, plain), array.attrs)
        array = CFTimedeltaCoder().encode(CFDatetimeCoder().encode(array, name), name)
        if array.dtype == np.int64:
            array.attrs.setdefault("_FillValue", np.iinfo(np.int64).min)  # NaT
    variable = Variable(
        array.shape,
        np.dtype(object),
        attributes=array.attrs,
        dimensions=tuple(map(str, array.dims)),
    )
    if _is_numbers(array):
        return replace(variable, dtype=array.dtype, stored=partial(_loaded, array))
    return replace(variable, items=partial(_texts, array)) if array.ndim == 1 else variable


def _loaded(array: Any) -> Stored:
    return Loaded(array.values)


def _texts(array: Any, start: int, stop: int) -> Array:
    part = array[start:stop]
    values = part.values
    texts = as_text(values if values.dtype.kind == "S" else values.astype(str))
    return np.where(part.isnull().values, "", texts)


class _Indexed(Stored):
    """A variable in a file, which Xarray reads as it is indexed."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, array.shape
        self.dtype = array.dtype.newbyteorder("=")
        preferred = array.encoding.get("preferred_chunks", {})
        self.chunks = tuple(preferred.get(dimension, 1) for dimension in array.dims)

    def read(self, region: Region, workspace: Workspace) -> Array:
        return self.array[region].values.astype(self.dtype, copy=False)
