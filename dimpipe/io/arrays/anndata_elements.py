"""Writes AnnData's elements to HDF5, a band of rows at a time.

AnnData's own writer takes a whole data frame, and brings pandas with it. Its layout is specified
at https://anndata.readthedocs.io/en/stable/fileformat-prose.html.
"""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.data.annotations import Annotation
from dimpipe.errors import DataError
from dimpipe.io.request import spare_memory
from dimpipe.io.writing import BAND_BYTES
from dimpipe.storage.csr import even_bands
from dimpipe.storage.source import Source

_INDEX = "_index"
# The encodings that are past version 0.1.0.
_SECOND_VERSIONS = ("array", "string", "string-array", "categorical", "dataframe", "numeric-scalar")


def marked(node: Any, encoding: str) -> Any:
    version = "0.2.0" if encoding in _SECOND_VERSIONS else "0.1.0"
    node.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return node


def write_value(parent: Any, key: str, value: Any) -> None:
    """An array that is in memory, dense or CSR; a number or a text; or a mapping of them."""
    if isinstance(value, Mapping):
        group = marked(parent.create_group(key), "dict")
        for name, member in value.items():
            write_value(group, name, member)
    elif hasattr(value, "indptr"):
        group = marked(parent.create_group(key), "csr_matrix")
        group.attrs["shape"] = value.shape
        for name in ("data", "indices", "indptr"):
            group.create_dataset(name, data=getattr(value, name))
    elif (values := np.asarray(value)).dtype.kind in "OUT":
        texts = parent.create_dataset(key, data=values.astype(object), dtype=h5py.string_dtype())
        marked(texts, "string-array" if values.ndim else "string")
    else:
        encoding = "array" if values.ndim else "numeric-scalar"
        marked(parent.create_dataset(key, data=values), encoding)


def write_matrix(parent: Any, key: str, source: Source) -> None:
    workspace = Workspace()
    if source.density is None:
        dataset = marked(parent.create_dataset(key, source.shape, source.dtype), "array")
        for top in range(0, source.shape[0], height := _dense_height(source)):
            dataset[top : top + height] = source.read_rows(slice(top, top + height), workspace)
        return
    indptr = np.concatenate([[0], np.cumsum(source.row_entries(), dtype=np.int64)])
    count = int(indptr[-1])
    index_type = np.int32 if max(count, source.shape[1]) < 2**31 else np.int64
    group = marked(parent.create_group(key), "csr_matrix")
    group.attrs["shape"] = source.shape
    group.create_dataset("indptr", data=indptr, dtype=index_type)
    data = group.create_dataset("data", (count,), source.dtype)
    indices = group.create_dataset("indices", (count,), index_type)
    for rows in even_bands(indptr, BAND_BYTES // 16):
        values = source.read_rows(rows, workspace)
        entries = slice(indptr[rows.start], indptr[rows.stop])
        data[entries], indices[entries] = values.data, values.indices


def _dense_height(source: Source) -> int:
    """Bands of whole chunks if there is room, so that each is decoded once."""
    (rows, width), chunk = source.shape, source.chunk_shape[0]
    height = max(BAND_BYTES // (width * source.dtype.itemsize), 1)
    whole_chunks = max(height // chunk, 1) * chunk
    if 2 * source.tile_bytes(min(whole_chunks, rows), width) <= spare_memory():
        return whole_chunks
    return height


def write_frame(parent: Any, key: str, index: Any, columns: Mapping[str, Annotation]) -> None:
    """A data frame. `index` holds texts, in memory or on disk."""
    frame = marked(parent.create_group(key), "dataframe")
    _write_column(frame, _INDEX, Annotation(index))
    names = []
    for given, column in columns.items():
        name = given.replace("/", "_")  # which would make a group
        while name in ("", ".") or name in frame or (name != given and name in columns):
            name += "_"
        _write_column(frame, name, column)
        names.append(name)
    frame.attrs["_index"] = _INDEX
    frame.attrs.create("column-order", np.array(names, object), dtype=h5py.string_dtype())


def _write_column(frame: Any, key: str, column: Annotation) -> None:
    group = frame.create_group(key)
    if column.levels is not None and column.levels.dtype.kind != "b":
        marked(group, "categorical").attrs["ordered"] = bool(column.attributes.get("ordered"))
        dates = column.levels.dtype.kind == "M"
        write_value(group, "categories", column.levels.astype(str) if dates else column.levels)
        smallest = np.min_scalar_type(-len(column.levels) - 1)
        codes = marked(group.create_dataset("codes", (len(column),), smallest), "array")
        for rows, band in column.located_bands():
            codes[rows] = band.values
        return
    has_gaps = _write_masked(group, column)
    kind = {"b": "boolean", "O": "string-array"}.get(group["values"].dtype.kind, "integer")
    if has_gaps:
        marked(group, f"nullable-{kind}")
        return
    values = group["values"]
    del frame[key]
    frame[key] = values


def _write_masked(group: Any, column: Annotation) -> bool:
    """Write "values" and a "mask" of their gaps. Returns whether the mask is needed."""
    dtype = _plain(column.select(slice(1))).dtype
    is_text = dtype.kind == "O"
    values = group.create_dataset(
        "values", (len(column),), h5py.string_dtype() if is_text else dtype
    )
    mask = group.create_dataset("mask", (len(column),), bool, fillvalue=False)
    marked(values, "string-array" if is_text else "array")
    marked(mask, "array")
    has_gaps = False
    for rows, band in column.located_bands():
        gaps = band.gaps()
        try:
            values[rows] = np.where(gaps, "", _plain(band)) if is_text else _plain(band)
        except ValueError as error:
            raise DataError(
                f"{group.name.lstrip('/')} has text that HDF5 cannot hold ({error}). Correct it "
                "in the input, or export to Parquet."
            ) from None
        if dtype.kind != "f" and gaps.any():
            mask[rows], has_gaps = gaps, True
    return has_gaps


def _plain(band: Annotation) -> Array:
    """Booleans, numbers or text, with anything in the gaps. AnnData has no type for dates."""
    if band.levels is not None:
        return band.levels[band.values]
    if band.kind == "date":
        return band.texts()
    return np.ma.filled(band.values, np.nan if band.values.dtype.kind == "f" else 0)
