"""A result's rows, and what its steps learned, as tables that can be read a band at a time."""

from functools import partial
from pathlib import Path

from dimpipe.arrays.core import Array, Workspace
from dimpipe.base.pipeline import Pipeline
from dimpipe.errors import JobError, suggestion
from dimpipe.io.arrays.container import read_container
from dimpipe.io.arrays.zarr import LABEL_ARRAYS, zarr_entries
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.io.writing import BandedTable
from dimpipe.storage.source import Tile

MODEL_TABLES = ("loadings", "variance", "features", "covariance", "correlation")


def rows_table(path: Path) -> BandedTable:
    request = Request(Input.model_validate(str(path)))
    data = read_container(str(path), zarr_entries(path, request), request)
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
        return data.source.read(Tile(slice(start, stop), every), Workspace()).T

    return BandedTable(labels, names, data.shape[0], columns)


def model_table(pipeline: Pipeline, what: str, step: str | None) -> BandedTable:
    """From the named step, or else from the last that has such a table."""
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
