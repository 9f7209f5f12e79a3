"""The `weight` step."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from dimpipe.arrays.core import FLOAT64, Array, floats_with_nan
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.block import Block
from dimpipe.data.cf import role_of
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.engine.memory import Footprint
from dimpipe.engine.rows import cheapest_access, stays_sparse
from dimpipe.errors import DataError, suggestion
from dimpipe.params import doc, expecting
from dimpipe.preprocessing.rowwise import plan_without_pass
from dimpipe.stats.column_stats import reduce_by_column

_Positive = Annotated[float, Field(gt=0)]


def _plain(value: Any) -> Any:
    """The weights as JSON would hold them, if they were given as an array or with integer keys."""
    if isinstance(value, dict):
        return {str(column): weight for column, weight in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


class Weight(Step):
    """Multiply each column by a weight.

    `weight: coslat` gives each cell of a map the square root of the cosine of its latitude, so that
    variance counts by area. `weight: idf` gives 1 + log((1 + n) / (1 + m)) to a column that is not
    zero in m of n rows, as scikit-learn's TF-IDF does, in one pass; other weights take none. Sparse
    data stays sparse.
    """

    name = "weight"
    role = Role.PREPARES
    invertible = True
    shorthand = "weights"
    dimensions = {"weights": ("feature",)}

    weights: Annotated[
        Literal["coslat", "idf"] | str | list[_Positive] | dict[str, _Positive],
        BeforeValidator(_plain),
        expecting("coslat, idf, an annotation's name, or positive numbers in a list or by column"),
        doc(
            "Or the name of an annotation of the columns; a list of one for each column; or a "
            "mapping from some columns, the rest having 1."
        ),
    ] = "coslat"

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        if self.checked().weights == "idf":
            output, size = data.rescaled(None, np.ones(data.shape[1])), 8 * data.shape[1]
            reading = cheapest_access(data, _counting_footprint(data))
            return StepPlan("inverse document frequencies", 1, reading, output, model_bytes=size)
        output = data.rescaled(None, 1 / self._weights(data))
        return plan_without_pass("columns weighted", output, 8 * data.shape[1])

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        self.weights_ = self._weights(data)

    def _transform(self, data: Dataset) -> Dataset:
        return data.rescaled(None, 1 / self.weights_)

    def inverse_transform(self, X: Any) -> Any:
        return like(X, self._aligned(as_dataset(X)).rescaled(None, self.weights_))

    def _weights(self, data: Dataset) -> Array:
        weights, width = self.checked().weights, data.shape[1]
        if weights == "coslat":
            return np.sqrt(np.cos(np.radians(_latitudes(data))))
        if weights == "idf":
            [used] = reduce_by_column(data, _nonzero, _counting_footprint(data), label="counting")
            return 1 + np.log((1 + data.total_weight) / (1 + used))
        if isinstance(weights, str):
            return _annotated(data, weights.removeprefix("var/"))
        if isinstance(weights, dict):
            return _by_column(data, weights)
        if len(weights) != width:
            raise DataError(
                f"{data.name} has {width:,} columns, but weight was given {len(weights):,} "
                "weights. Give one for each, or give them by name."
            )
        return np.array(weights)

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def findings(self) -> list[str]:
        return [f"weights from {self.weights_.min():.3g} to {self.weights_.max():.3g}"]


def _counting_footprint(data: Dataset) -> Footprint:
    return Footprint(cell=18, summary=8 * data.shape[1], densifies=not stays_sparse(data))


def _nonzero(block: Block) -> Array:
    return block.column_sums(block.values(FLOAT64) != 0)[None]


def _annotated(data: Dataset, name: str) -> Array:
    if name not in data.var or data.var[name].kind != "number":
        hint = suggestion(name, ["coslat", "idf", *data.var.of_kind("number")])
        raise DataError(f'{data.name} has no numbers called "{name}" to weight columns by. {hint}')
    weights = floats_with_nan(data.var[name].values[:])
    if len(odd := np.flatnonzero(~(np.isfinite(weights) & (weights > 0)))):
        column = odd[0] if data.columns is None else f'"{data.columns[odd[0]]}"'
        raise DataError(
            f'{data.name}, column {column}: its "{name}" is {weights[odd[0]]:g}, but a weight must '
            'be a positive number. Correct it, or drop such columns by "where".'
        )
    return weights


def _latitudes(data: Dataset) -> Array:
    grid = data.grid
    name = grid and _latitude_name(grid)
    if grid is None or not name:
        raise DataError(
            f'{data.name} has no coordinate "lat", nor any in "degrees_north", for "weight: '
            'coslat". Read a NetCDF or Xarray file that has one, or give the weights.'
        )
    latitudes, units = grid.along(name), grid.attributes.get(name, {}).get("units", "")
    numbers = latitudes.dtype.kind in "iuf"
    if numbers and units.startswith("rad"):
        latitudes = np.degrees(latitudes)
    in_degrees = units.lower().startswith(("deg", "rad", "°")) or not units
    if not (numbers and in_degrees and (np.abs(latitudes) <= 90.001).all()):
        raise DataError(f'{data.name}: "{name}" is not in degrees from -90 to 90. Correct it.')
    if not units and name in grid.coordinates and _is_index(grid.coordinates[name]):
        raise DataError(
            f'{data.name}: "{name}" counts from {grid.coordinates[name][0]} as an index does. If '
            'it is the latitude, give it the units "degrees_north"; or else give the weights.'
        )
    return np.clip(latitudes.astype(float), -90, 90)


def _latitude_name(grid: Grid) -> str | None:
    """On a grid with a rotated pole, a cell's area goes by its latitude from that pole."""
    if name := grid.find("y"):
        about = grid.attributes.get(name, {})
        if about.get("standard_name", "grid_latitude" if name == "rlat" else "") == "grid_latitude":
            return name
        # Some files mark their latitude only as the axis Y.
        if about.get("units", "").startswith("deg") or role_of(name, {}) == "latitude":
            return grid.find("latitude") or name
    return grid.find("latitude")


def _is_index(values: Array) -> bool:
    return values.dtype.kind in "iu" and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _by_column(data: Dataset, weights: dict[str, float]) -> Array:
    """All the weights, from a mapping whose keys are names or, failing that, positions."""
    positions = np.arange(data.shape[1]).astype(str)
    names = positions if data.columns is None else data.columns
    each = np.ones(data.shape[1])
    for column, weight in weights.items():
        found = names == column if column in names else positions == column
        if not found.any():
            hint = suggestion(column, names)
            raise DataError(f'{data.name} has no column "{column}" to weight. {hint}')
        each[found] = weight
    return each
