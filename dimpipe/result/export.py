"""Writes a result's rows, or a table of its model, as CSV, Parquet or NPY."""

import os
from functools import partial
from pathlib import Path

from dimpipe.arrays.core import Array, Workspace
from dimpipe.arrays.points import as_dense
from dimpipe.base.pipeline import Pipeline
from dimpipe.errors import JobError, suggestion
from dimpipe.io.arrays.container import read_container
from dimpipe.io.arrays.zarr import LABEL_ARRAYS, zarr_variables
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.io.writing import BandedTable, write_table
from dimpipe.result.atomic import TABLE_FORMATS, atomic_path, check_free, table_format
from dimpipe.result.manifest import MANIFEST, read_manifest
from dimpipe.result.model import load_steps
from dimpipe.result.rows import DATA
from dimpipe.storage.paths import as_path
from dimpipe.storage.source import Tile

TABLES = ("rows", "loadings", "variance", "features", "covariance", "correlation")


def export(
    result: str | os.PathLike[str],
    file: str | os.PathLike[str],
    what: str = "rows",
    *,
    step: str | None = None,
    vector: str | None = None,
    overwrite: bool = False,
) -> tuple[int, int]:
    """Write a table in the format that the file's name shows, and return its shape.

    With `vector`, a Parquet file holds the values as one list column of that name.
    """
    folder, path = as_path(result), Path(file)
    if what not in TABLES:
        raise JobError(f'There is no table "{what}" to export. {suggestion(what, TABLES)}')
    if what == "rows" and step is not None:
        raise JobError("Only the last step's rows are kept. Leave out --step, or add --what.")
    if (kind := table_format(path.name)) is None:
        raise JobError(f"{path}: end the name with one of {', '.join(TABLE_FORMATS)}.")
    if vector is not None and kind != ".parquet":
        raise JobError(f"{path}: only Parquet has list columns. Rename it, or leave out --vector.")
    entries = read_manifest(folder)["entries"]
    check_free(path, [folder / entry for entry in (*entries, MANIFEST)], overwrite=overwrite)
    if what == "rows" and DATA not in entries:
        raise JobError(f"{folder} holds a model and no rows. Choose another --what, or apply it.")
    if what == "rows":
        table = _rows_table(folder / DATA)
    else:
        table = _model_table(load_steps(folder), what, step)
    with atomic_path(path) as draft:
        write_table(table, draft, kind, vector)
    return table.length, len(table.names)


def _rows_table(path: Path) -> BandedTable:
    request = Request(Input.model_validate(str(path)))
    data = read_container(str(path), zarr_variables(path, request), request)
    every = slice(0, data.shape[1])
    labels = {
        LABEL_ARRAYS[label]: values
        for label in ("ids", "target", "groups")
        if (values := getattr(data, label)) is not None
    }
    names = (
        [f"x{at}" for at in range(data.shape[1])] if data.columns is None else list(data.columns)
    )

    def columns(start: int, stop: int) -> Array:
        return as_dense(data.source.read(Tile(slice(start, stop), every), Workspace())).T

    return BandedTable(labels, names, data.shape[0], columns)


def _model_table(pipeline: Pipeline, what: str, step: str | None) -> BandedTable:
    """A table of the named step, or else of the last step that has one of this name."""
    steps = pipeline.named_steps
    if step is not None and step not in steps:
        raise JobError(f'The result has no step "{step}". {suggestion(step, steps)}')
    for candidate in [steps[step]] if step else reversed(pipeline.steps):
        if table := candidate.tables().get(what):
            parts = list(table.values.values())
            return BandedTable(
                table.labels, list(table.values), len(parts[0]), partial(_band, parts)
            )
    owner = f'The step "{step}" has no' if step else "No step of this result has"
    raise JobError(f"{owner} {what} to export. Choose another --what.")


def _band(columns: list[Array], start: int, stop: int) -> list[Array]:
    return [column[start:stop] for column in columns]
