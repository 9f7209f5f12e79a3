"""Writes a result as NetCDF-4 under the CF conventions, a band of rows or a map at a time."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from dimpipe.arrays.core import Array, Workspace, floats_with_nan
from dimpipe.arrays.points import as_dense
from dimpipe.base.step import Step
from dimpipe.data.annotations import Annotation
from dimpipe.data.cf import description, role_of
from dimpipe.data.dataset import Dataset
from dimpipe.data.dates import cf_attributes
from dimpipe.data.grid import Grid
from dimpipe.data.levels import with_boolean_type
from dimpipe.io.writers import RECONSTRUCTION, Export
from dimpipe.io.writing import BAND_BYTES

_TIME_UNITS = ("s", "ms", "us", "ns")
_NO_TIME = np.iinfo(np.int64).min
_CF_OF_ROLE = {
    "latitude": {"standard_name": "latitude", "units": "degrees_north"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east"},
}
_OF_MODES = {
    "explained_variance": {"long_name": "variance of the scores"},
    "explained_variance_ratio": {"long_name": "share of the total variance", "units": "1"},
}
# The names that users will look for, which no annotation may take first.
_RESERVED = ("mode", "scores", "components", *_OF_MODES)


def write_netcdf(export: Export, path: Path) -> tuple[int, int]:
    """Write the rows, and the components that made them. A result may lack either."""
    is_step = export.options.step in export.steps  # if not, `chosen_rows` judges the name
    steps = list((export.chosen_steps() if is_step else export.steps).values())
    model_only = not export.rows and _linear_steps(steps, steps[-1].get_feature_names_out())
    rows = None if model_only else export.chosen_rows()
    names = steps[-1].get_feature_names_out() if rows is None else rows.columns
    with h5netcdf.File(path, "w") as opened:
        file = _File(opened)
        _set(opened, {"Conventions": "CF-1.11", "source": "dimpipe"})
        rebuilt = RECONSTRUCTION in export.rows
        if rows is not None and (rebuilt or _has_input_columns(rows, steps)):
            columns = _Axes.of_columns(file, rows.grid, names, rows.shape[1])
            _write_rows(file, rows, columns, same_units=rebuilt)
            return rows.shape
        assert names is not None
        modes, opened.dimensions["mode"] = _Axes(["mode"]), len(names)
        numbers = Annotation.of(np.arange(1, len(names) + 1), long_name="mode")
        file.annotation("mode", ["mode"], numbers)
        modes.add(file, "mode_name", Annotation.of(names))
        if rows is not None:
            _write_rows(file, rows, modes)
        if linear := _linear_steps(steps, names):
            _write_components(file, linear, names, modes)
    return (len(names), linear[0].n_features_in_) if rows is None else rows.shape


def _has_input_columns(rows: Dataset, steps: list[Step]) -> bool:
    if rows.grid is not None or rows.columns is None:
        return True
    given = steps[0].features.names if steps else None
    return given is not None and set(rows.columns) <= set(given)


def _linear_steps(steps: list[Step], names: Array) -> list[Step]:
    """The step whose components made these columns, after any like steps just before it."""
    linear = ["components" in step.learned() for step in steps]
    for last in reversed(np.flatnonzero(linear).tolist()):
        if set(names) <= set(steps[last].get_feature_names_out()):
            first = max((at + 1 for at in range(last) if not linear[at]), default=0)
            return steps[first : last + 1]
    return []


class _File:
    """An open file, with names made legal and distinct."""

    def __init__(self, opened: Any) -> None:
        self.opened, self._taken = opened, set(_RESERVED)

    def new_name(self, wanted: str) -> str:
        name = re.sub(r"^\W|[^\w.@+-]", "_", wanted)[:60] or "_"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def dimension(self, wanted: str, size: int) -> str:
        name = self.new_name(wanted)
        self.opened.dimensions[name] = size
        return name

    def floats(
        self, name: str, axes: Iterable["_Axes"], dtype: Any, about: Mapping[str, str]
    ) -> Any:
        axes = list(axes)
        dimensions = [dimension for one in axes for dimension in one.dimensions]
        variable = self.opened.create_variable(name, dimensions, dtype, fillvalue=np.nan)
        listed = " ".join(name for one in axes for name in one.auxiliary)
        _set(variable, {**about, "coordinates": listed})
        return variable

    def annotation(self, name: str, dimensions: list[str], annotation: Annotation) -> None:
        about = description(annotation.attributes)
        gaps = any(band.gaps().any() for band in annotation.bands())
        unit = _time_unit(annotation)
        if annotation.kind == "date":
            about |= cf_attributes(unit, annotation.attributes)
        dtype = _stored(annotation.select(slice(0, 1)), unit, gaps).dtype
        if dtype.kind == "b":
            dtype, about["dtype"] = np.dtype(np.int8), "bool"  # as Xarray writes booleans
        fill = {"f": np.nan, "i": _NO_TIME}.get(dtype.kind) if gaps else None
        stored = h5py.string_dtype() if dtype.kind == "O" else dtype
        variable = self.opened.create_variable(name, dimensions, stored, fillvalue=fill)
        _set(variable, about)
        if len(dimensions) != 1:
            variable[...] = _stored(annotation, unit, gaps).reshape(variable.shape)
            return
        for rows, band in annotation.located_bands():
            variable[rows] = _stored(band, unit, gaps)


class _Axes:
    """The dimensions of the rows or of the columns, and their auxiliary coordinates."""

    def __init__(self, dimensions: list[str], grid: Grid | None = None) -> None:
        self.dimensions, self.grid = dimensions, grid
        self.auxiliary: list[str] = []

    def add(
        self, file: _File, wanted: str, annotation: Annotation, dimensions: list[str] | None = None
    ) -> None:
        self.auxiliary.append(name := file.new_name(wanted))
        if name != wanted:
            annotation = replace(
                annotation, attributes={"long_name": wanted, **annotation.attributes}
            )
        file.annotation(name, self.dimensions if dimensions is None else dimensions, annotation)

    def laid_out(self, rows: Array) -> Array:
        return rows if self.grid is None else self.grid.unflatten(rows)

    @classmethod
    def of_rows(cls, file: _File, rows: Dataset) -> "_Axes":
        obs = rows.obs.opened(rows.obs)
        marked = (name for name, one in obs.items() if one.attributes.get("axis") == "T")
        time = next(marked, None)
        axes = cls([file.dimension(time or "row", rows.shape[0])])
        labels = {"id": rows.ids, "target": rows.target, "groups": rows.groups}
        if time is not None:
            times = obs.pop(time)
            if times.kind == "date":
                times = replace(times, attributes={"standard_name": "time", **times.attributes})
            file.annotation(axes.dimensions[0], axes.dimensions, times)
            first = times.select(slice(0, 1)).texts()[0]
            if rows.ids is not None and str(rows.ids[0]).startswith(str(first)):
                del labels["id"]  # they are the times again
        for name, values in labels.items():
            if values is not None and name not in obs:
                obs[name] = Annotation.of(with_boolean_type(values))
        for name, annotation in obs.items():
            axes.add(file, name, annotation)
        return axes

    @classmethod
    def of_columns(cls, file: _File, grid: Grid | None, names: Array | None, width: int) -> "_Axes":
        if grid is None or (names is not None and len(grid.shape) == 1):
            axes = cls([file.dimension(grid.dimensions[0] if grid else "feature", width)])
            labels = np.arange(width) if names is None else names
            file.annotation(axes.dimensions[0], axes.dimensions, Annotation.of(labels))
            if grid is not None:
                for name in grid.auxiliary:
                    axes.add(file, name, _coordinate(grid, name, grid.along(name)))
            return axes
        sizes = zip(grid.dimensions, grid.shape, strict=True)
        written = {dimension: file.dimension(dimension, size) for dimension, size in sizes}
        axes = cls(list(written.values()), grid)
        for name, values in grid.coordinates.items():
            file.annotation(written[name], [written[name]], _coordinate(grid, name, values))
        for name, one in grid.auxiliary.items():
            dimensions = [written[dimension] for dimension in one.dimensions]
            axes.add(file, name, _coordinate(grid, name, one.values), dimensions)
        return axes


def _coordinate(grid: Grid, name: str, values: Array) -> Annotation:
    about = grid.attributes.get(name, {})
    role = role_of(name, about)
    implied = _CF_OF_ROLE.get(role or "", {}) if role and grid.find(role) == name else {}
    return Annotation.of(values.reshape(-1), **implied | about)


def _write_rows(file: _File, rows: Dataset, columns: _Axes, *, same_units: bool = False) -> None:
    name, about = "scores", {"long_name": "scores"}
    if columns.dimensions != ["mode"]:
        variables = rows.grid.variables if rows.grid else {}
        name, about = next(iter(variables.items())) if len(variables) == 1 else ("", {})
        name, about = file.new_name(name or "X"), about if same_units else {}
    axes = _Axes.of_rows(file, rows), columns
    variable = file.floats(name, axes, rows.float_dtype, about)
    length, width = rows.shape
    cells = width if columns.grid is None else columns.grid.size
    height, workspace = max(BAND_BYTES // (8 * cells), 1), Workspace()
    for start in range(0, length, height):
        band = slice(start, min(start + height, length))
        variable[band] = columns.laid_out(as_dense(rows.source.read_rows(band, workspace)))


def _write_components(file: _File, steps: list[Step], names: Array, modes: _Axes) -> None:
    """The last step's components in the first one's columns, so that those of ICA are maps too."""
    first, learned = steps[0], steps[-1].learned()
    positions = {name: at for at, name in enumerate(steps[-1].get_feature_names_out())}
    chosen = [positions[name] for name in names]
    for name, about in _OF_MODES.items():
        if name in learned:
            file.floats(name, [modes], float, about)[...] = learned[name][chosen]
    columns = _Axes.of_columns(file, first.grid, first.features.names, first.n_features_in_)
    about = {"long_name": "components"}
    variable = file.floats("components", [modes, columns], learned["components"].dtype, about)
    for mode, at in enumerate(chosen):
        component = learned["components"][at]
        for step in steps[-2::-1]:
            component = component @ step.learned()["components"]
        variable[mode] = columns.laid_out(component)


def _time_unit(annotation: Annotation) -> str:
    """The coarsest unit that holds every date exactly."""
    if annotation.values.dtype.kind != "M":
        return "s"

    def holds(unit: str) -> bool:
        bands = (band.values for band in annotation.bands())
        return all(np.array_equal(one.astype(f"M8[{unit}]"), one, equal_nan=True) for one in bands)

    return next(filter(holds, _TIME_UNITS), "ns")


def _stored(band: Annotation, unit: str, gaps: bool) -> Array:
    """Values of a type that NetCDF has. `gaps` is whether any band has some."""
    values = band.values[:]
    if values.dtype.kind == "M":
        return values.astype(f"M8[{unit}]").view(np.int64)
    if band.kind == "date":
        return np.ma.filled(values.astype(np.int64), _NO_TIME)
    if band.levels is not None and band.levels.dtype.kind in "biuf":
        values = np.ma.masked_array(band.levels[values], band.gaps())
    elif band.kind != "number":
        return np.array([(text or "").replace("\0", "") for text in band.texts()], object)
    if gaps or values.dtype == np.float16:
        return floats_with_nan(values)
    return np.ma.getdata(values)


def _set(node: Any, attributes: Mapping[str, str]) -> None:
    for key, text in attributes.items():
        if text:  # bytes become NetCDF's characters, which older tools read; text its strings
            node.attrs[key] = np.bytes_(text) if text.isascii() else text
