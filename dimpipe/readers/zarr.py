"""Zarr arrays and groups, our own `data.zarr` among them."""

from pathlib import Path
from typing import Any

import zarr

from dimpipe.core.dataset import Dataset
from dimpipe.errors import DataError, suggestion
from dimpipe.readers.options import Input
from dimpipe.store.census import COMPLETE, check_chunks
from dimpipe.store.zarr_source import ZarrSource, open_zarr, read_whole

LABEL_ARRAYS = {"columns": "column", "ids": "id", "target": "target", "groups": "groups"}
"""Where `data.zarr` keeps each of a Dataset's labels."""


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def read_zarr(path: Path, options: Input) -> Dataset:
    node, name = open_zarr(path), options.path
    labels: dict[str, Any] = {}
    if isinstance(node, zarr.Group):
        arrays = {key: item for key, item in node.members(None) if isinstance(item, zarr.Array)}
        key = _choose(name, arrays, options.array)
        if arrays[key].attrs.get(COMPLETE) and key == "X":
            for label, stored in LABEL_ARRAYS.items():
                if stored in arrays:
                    labels[label] = read_whole(arrays[stored], f"{name}/{stored}")
        node, name = arrays[key], f"{name}/{key}"
    source = ZarrSource(node, name)
    notices = check_chunks(source.chunks, accept_absent_rows=options.accept_absent_rows)
    return Dataset(source, notices=tuple(notices), **labels)


def _choose(name: str, arrays: dict[str, zarr.Array[Any]], wanted: str | None) -> str:
    if wanted is not None:
        if wanted not in arrays:
            raise DataError(f'{name} has no array "{wanted}". {suggestion(wanted, arrays)}')
        return wanted
    matrices = [key for key, array in arrays.items() if array.ndim == 2]
    if len(matrices) == 1:
        return matrices[0]
    if not matrices:
        raise DataError(f"{name} holds no matrix. Check that it was written in full.")
    shapes = ", ".join(f"{key} {arrays[key].shape}" for key in sorted(matrices))
    raise DataError(f'{name} holds several matrices: {shapes}. Name one as "array" under "input".')
