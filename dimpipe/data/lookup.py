"""Finds a dataset's annotations and columns by the names and patterns that users give."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.arrays.points import as_dense
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, suggestion
from dimpipe.storage.labels import labels_from
from dimpipe.storage.source import Source, Tile
from dimpipe.units import MB

# One column is taken from tiles of about this size, if its chunks span many.
_TILE_BYTES = 16 * MB


def has_row_annotation(data: Dataset, name: str) -> bool:
    return name in data.source_obs or _stored_column(data, name) is not None


def row_annotations(data: Dataset, names: Sequence[str], option: str = "") -> dict[str, Annotation]:
    """For each source row: annotations, or columns of the stored matrix. `option` asks for them."""
    for name in names:
        if not has_row_annotation(data, name):
            stored = data.stored_names()
            known = [*data.source_obs, *(() if stored is None else stored)]
            purpose = f' for "{option}"' if option else ""
            raise DataError(
                f'{data.name} has no column "{name}"{purpose}. {suggestion(name, known)}'
            )
    found = data.source_obs.opened(name for name in names if name in data.source_obs)
    return {name: found[name] if name in found else _from_matrix(data, name) for name in names}


def _stored_column(data: Dataset, name: str) -> int | None:
    """The position in the source of the column so named, or, if they have no names, numbered."""
    names, width = data.stored_names(), data.source.shape[1]
    if names is None:
        return int(name) if name.isdecimal() and int(name) < width else None
    return next(iter(np.flatnonzero(names == name).tolist()), None)


def _from_matrix(data: Dataset, name: str) -> Annotation:
    source, column = data.source, _stored_column(data, name)
    assert column is not None
    if not source.readable:
        return Annotation(np.broadcast_to(1.0, source.shape[0]))
    return Annotation.of(labels_from(partial(_read_column, source, column), source.shape[0]))


def _read_column(source: Source, column: int, start: int, stop: int) -> Array:
    height = max(_TILE_BYTES // (8 * source.chunk_shape[1]), source.chunk_shape[0])
    cuts, workspace = source.cuts(start, stop, height), Workspace()
    tiles = (Tile(rows, slice(column, column + 1)) for rows in map(slice, cuts, cuts[1:]))
    return np.concatenate([as_dense(source.read(tile, workspace))[:, 0].copy() for tile in tiles])


def columns_matching(pattern: str, names: Iterable[str], var: Annotations) -> list[int]:
    """The columns whose names fit a pattern; or else, those whose entries in a `var` column do."""
    if found := _matching(pattern, names):
        return found
    for annotation in var.of_kind("text", "category").values():
        if found := _matching(pattern, annotation.texts()):
            return found
    return []


def _matching(pattern: str, names: Iterable[str | None]) -> list[int]:
    return [
        at
        for at, name in enumerate(names)
        if name and (name == pattern or fnmatchcase(name, pattern))
    ]
