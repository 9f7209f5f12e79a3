"""A result's rows, and what its steps learned, as tables that can be read a band at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.catalog import unique_names
from dimpipe.core.pipeline import Pipeline
from dimpipe.core.step import Step
from dimpipe.errors import JobError, suggestion
from dimpipe.numerics.arrays import Array, Workspace
from dimpipe.readers.container import read_container
from dimpipe.readers.options import Input
from dimpipe.readers.request import Request
from dimpipe.readers.zarr import LABEL_ARRAYS, zarr_entries
from dimpipe.store.source import Tile
from dimpipe.units import MB

BAND_BYTES, _LONGEST_BAND = 16 * MB, 2**16


@dataclass(frozen=True)
class Table:
    labels: dict[str, Any]
    """The columns that say what a row is."""
    names: list[str]
    length: int
    columns: Callable[[int, int], Any]
    """The other columns' values in some rows, a column at a time."""

    def bands(self, size: int = BAND_BYTES) -> Iterator[tuple[dict[str, Array], Any]]:
        height = min(max(size // (8 * len(self.names)), 1), _LONGEST_BAND)
        for start in range(0, self.length, height):
            stop = min(start + height, self.length)
            labels = {name: values[start:stop] for name, values in self.labels.items()}
            yield labels, self.columns(start, stop)


def rows_table(path: Path) -> Table:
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

    return Table(labels, names, data.shape[0], columns)


def model_table(pipeline: Pipeline, what: str, step: str | None) -> Table:
    """From the named step, or else from the last that has such a table."""
    steps = pipeline.named_steps
    if step is not None and step not in steps:
        raise JobError(f'The result has no step "{step}". {suggestion(step, steps)}')
    for candidate in [steps[step]] if step else reversed(pipeline.steps):
        labels, columns = MODEL_TABLES[what](candidate)
        if columns:
            return _table(labels, columns)
    owner = f'The step "{step}" has no' if step else "No step of this result has"
    raise JobError(f"{owner} {what} to export. Choose another --what.")


Columns = dict[str, Array]


def _table(labels: Columns, columns: Columns) -> Table:
    parts = list(columns.values())
    return Table(labels, list(columns), len(parts[0]), lambda a, b: [one[a:b] for one in parts])


def _loadings(step: Step) -> tuple[Columns, Columns]:
    learned = step.learned()
    components = learned["loadings"].T if "loadings" in learned else learned.get("components")
    if components is None:
        return {}, {}
    return _feature_labels(step), dict(zip(step.get_feature_names_out(), components, strict=True))


def _variance(step: Step) -> tuple[Columns, Columns]:
    columns = _along(step, "component")
    if not columns:
        return {}, {}
    if "explained_variance_ratio" in columns:
        columns["cumulative_ratio"] = np.cumsum(columns["explained_variance_ratio"])
    return {"component": step.get_feature_names_out()}, columns


def _features(step: Step) -> tuple[Columns, Columns]:
    return _feature_labels(step), _along(step, "feature")


def _square(name: str, step: Step) -> tuple[Columns, Columns]:
    if (matrix := step.learned().get(name)) is None:
        return {}, {}
    labels = _feature_labels(step)
    return labels, dict(zip(unique_names(list(map(str, labels["feature"]))), matrix, strict=True))


MODEL_TABLES: dict[str, Callable[[Step], tuple[Columns, Columns]]] = {
    "loadings": _loadings,
    "variance": _variance,
    "features": _features,
    "covariance": partial(_square, "covariance"),
    "correlation": partial(_square, "correlation"),
}


def _along(step: Step, dimension: str) -> Columns:
    learned = step.learned().items()
    return {name: values for name, values in learned if step.dimensions.get(name) == (dimension,)}


def _feature_labels(step: Step) -> Columns:
    names, grid = step.features.names, step.grid
    if names is None:
        names = np.arange(step.n_features_in_) if grid is None else grid.places
    labels = {"feature": names}
    if grid is not None and (len(grid.shape) > 1 or grid.coordinates):
        labels |= {dimension: grid.along(dimension) for dimension in grid.dimensions}
    return labels
