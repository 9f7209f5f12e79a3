"""Finds a variable's coordinates by the CF conventions, and from them its samples and its grid."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.data.cf import Role, attribute, description, role_of, stated_role
from dimpipe.data.grid import Coordinate, Grid
from dimpipe.io.arrays.cf import readable_values
from dimpipe.io.arrays.variable import Variable, Variables
from dimpipe.storage.stored import Loaded

_HORIZONTAL = {"latitude", "longitude", "y", "x"}
# What Xarray calls the variable of a DataArray that has no name.
UNNAMED = "__xarray_dataarray_variable__"
# The coordinates in use, by name and shape. A thousand files on one grid then hold one copy.
_IN_USE: WeakValueDictionary[tuple[Any, ...], Array] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Layout:
    """Which of a variable's axes are its rows and its columns, and what describes them."""

    key: str
    variable: Variable
    coordinates: dict[str, Variable]
    """By name. Each has its dimensions."""
    row_axis: int | None
    """None if the whole variable is one sample, as a daily map is."""

    @classmethod
    def of(cls, variables: Variables, key: str, transpose: bool) -> Self:
        variable, coordinates = variables[key], coordinates_of(variables, key)
        axis = len(variable.shape) - 1 if transpose else _sample_axis(variable, coordinates)
        if axis is not None and variable.dimensions:
            along = variable.dimensions[axis]
            coordinates = {name: _without_repeats(one, along) for name, one in coordinates.items()}
        return cls(key, variable, coordinates, axis)

    @cached_property
    def column_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.variable.shape)) if axis != self.row_axis)

    @cached_property
    def row_dimension(self) -> str | None:
        named = self.variable.dimensions and self.row_axis is not None
        return self.variable.dimensions[self.row_axis or 0] if named else None

    @cached_property
    def dimensions(self) -> dict[str, int]:
        """The name and size of each dimension of a row."""
        names, shape = self.variable.dimensions, self.variable.shape
        if len(set(names)) < len(shape):  # unnamed, or square as a matrix of distances is
            return {f"axis_{axis}": shape[axis] for axis in self.column_axes}
        return {names[axis]: shape[axis] for axis in self.column_axes}

    @cached_property
    def of_rows(self) -> dict[str, Variable]:
        """The rows' coordinates. A scalar is one, unless it is the level of the map."""
        return {
            name: one
            for name, one in self.coordinates.items()
            if one.dimensions == (self.row_dimension,)
            or (not one.dimensions and role_of(name, one.attributes) != "vertical")
        }

    @cached_property
    def of_columns(self) -> dict[str, Variable]:
        rows, dimensions = self.of_rows, self.dimensions.keys()
        return {
            name: one
            for name, one in self.coordinates.items()
            if name not in rows and set(one.dimensions) <= dimensions
        }

    @cached_property
    def time(self) -> str | None:
        """The coordinate that gives each row its time."""
        along = self.of_rows.items()
        own = () if self.row_axis is None else (self.row_dimension,)
        return _best_time({name: one for name, one in along if one.dimensions == own})

    @cached_property
    def quantity(self) -> dict[str, dict[str, str]]:
        """The variable's name and description, if it follows the conventions at all."""
        if not self.variable.dimensions or self.variable.label_keys or self.variable.is_main:
            return {}
        name = posixpath.basename(self.key).removeprefix(UNNAMED)
        return {name: description(self.variable.attributes)}

    def ids(self) -> Any:
        """The rows' names: their `cf_role`, or else their dimension's coordinate or their time."""
        if not self.coordinates:
            return None
        rows = self.of_rows
        names = [_identifier(rows, self.row_dimension), self.row_dimension, self.time]
        found = next((rows[name] for name in names if name in rows), None)
        if found is None:
            return None
        return found.values() if found.shape else _values(found).reshape(1)

    def grid(self) -> tuple[Grid | None, Array | None]:
        """The grid of a row; and the columns' names, if its one dimension has text or ids."""
        if len(self.column_axes) < 2 and not self.variable.dimensions:
            return None, None
        dimensions, found = self.dimensions, self.of_columns
        if len(dimensions) < 2 and not found and not self.quantity:
            return None, None
        values = {name: _interned(name, _values(one)) for name, one in found.items()}
        attributes = {name: _described(one, values[name]) for name, one in found.items()}
        along = {}
        for dimension in dimensions:
            if (name := _identifier(found, dimension) or dimension) in found:
                along[dimension], attributes[dimension] = values[name], attributes[name]
        columns = None
        if len(dimensions) == len(along) == 1:
            [(dimension, labels)] = along.items()
            if labels.dtype.kind == "O" or "cf_role" in attributes[dimension]:
                columns = along.pop(dimension)
        auxiliary = {
            name: Coordinate(one.dimensions, values[name])
            for name, one in found.items()
            if name not in dimensions
        }
        shape = tuple(dimensions.values())
        grid = Grid(tuple(dimensions), shape, along, None, auxiliary, attributes, self.quantity)
        return grid, columns


def coordinates_of(variables: Variables, key: str) -> dict[str, Variable]:
    """Those of its dimensions, those that it lists, and those beside it that mark a place."""
    variable, group = variables[key], posixpath.dirname(key)
    if not variable.dimensions or variable.label_keys:
        return {}
    sizes = dict(zip(variable.dimensions, variable.shape, strict=False))
    marked = (
        posixpath.basename(at)
        for at, one in variables.items()
        if one.dimensions and posixpath.dirname(at) == group and is_location(one)
    )
    coordinates = {}
    for name in [*sizes, *attribute(variable.attributes, "coordinates").split(), *marked]:
        paths = (posixpath.normpath(posixpath.join(group, name)), name)
        at = next((path.strip("/") for path in paths if path.strip("/") in variables), key)
        one = variables[at]
        if name in sizes and len(one.shape) == 1 and not one.dimensions:
            one = replace(one, dimensions=(name,))  # HDF5 does not attach a scale to itself
        readable = one.stored is not None or (one.items is not None and len(one.shape) == 1)
        fits = one.shape == tuple(sizes.get(dimension) for dimension in one.dimensions)
        if at != key and readable and fits and one.dtype.kind != "c":
            # A map that is named like one of its own dimensions must not pass for that one's.
            clashes = name in sizes and one.dimensions != (name,)
            coordinates[f"{name}_values" if clashes else posixpath.basename(name)] = one
    for dimension in [name for name in sizes if name not in coordinates]:
        # As in sgkit, where "sample_id" names the "samples".
        ids = variables.get(posixpath.join(group, f"{dimension.removesuffix('s')}_id"))
        if ids and ids.items and (ids.dimensions, ids.shape) == ((dimension,), (sizes[dimension],)):
            coordinates[dimension] = ids
    return coordinates


def _without_repeats(coordinate: Variable, along: str) -> Variable:
    """A map of places that is repeated for every time, as WRF's are, as one map.

    It is left as it is if it ends elsewhere than it starts, as a nest that follows a storm does.
    """
    repeated = len(coordinate.shape) > 2 and coordinate.dimensions[0] == along
    if not (repeated and coordinate.stored and is_location(coordinate)):
        return coordinate
    stored, (times, *shape) = coordinate.stored(), coordinate.shape
    first, last = (
        stored.read((slice(at, at + 1), *(slice(0, size) for size in shape)), Workspace())[0]
        for at in (0, times - 1)
    )
    if not np.array_equal(first, last, equal_nan=True):
        return coordinate
    return replace(
        coordinate,
        shape=tuple(shape),
        dimensions=coordinate.dimensions[1:],
        stored=partial(Loaded, first),
    )


def is_location(variable: Variable) -> bool:
    """Whether its attributes make it a latitude, a longitude or the ids of stations."""
    role = stated_role(variable.attributes)
    return role in ("latitude", "longitude") or "cf_role" in variable.attributes


def has_scalar_time(variables: Variables, key: str) -> bool:
    """Whether a variable has a scalar time, which makes even a vector a row."""
    if "coordinates" not in variables[key].attributes:
        return False
    found = coordinates_of(variables, key)
    return bool(_best_time({name: one for name, one in found.items() if not one.shape}))


def _sample_axis(variable: Variable, coordinates: Mapping[str, Variable]) -> int | None:
    """Time; or else the first axis, unless that would take a map apart."""
    if not (dimensions := variable.dimensions):
        return 0
    own = {name: coordinates[name] for name in dimensions if name in coordinates}
    bare = {name: Variable((), variable.dtype) for name in dimensions if name not in own}
    if time := _best_time(own | bare):
        return dimensions.index(time)
    roles: dict[str, set[Role | None]] = {name: set() for name in dimensions}
    for name, one in (bare | dict(coordinates)).items():
        for dimension in one.dimensions or ((name,) if name in bare else ()):
            roles[dimension].add(role_of(name, one.attributes))
    if time := _best_time({name: one for name, one in coordinates.items() if len(one.shape) < 2}):
        if along := coordinates[time].dimensions:
            return dimensions.index(along[0])
        return next((at for at, name in enumerate(dimensions) if "member" in roles[name]), None)
    if sum(bool(found & _HORIZONTAL) for found in roles.values()) < 2:
        return 0
    spatial = {*_HORIZONTAL, "vertical"}
    return next((at for at, name in enumerate(dimensions) if not roles[name] & spatial), None)


def _best_time(coordinates: Mapping[str, Variable]) -> str | None:
    """Of several times, as a forecast has, the one that is marked as the axis."""

    def evidence(name: str) -> tuple[bool, ...]:
        about = description(coordinates[name].attributes)
        marks = about.get("axis") == "T", about.get("standard_name") == "time"
        # A forecast has one "time", of its start, and a "valid_time" for each step.
        steps = name == "valid_time" and bool(coordinates[name].shape)
        return *marks, " since " in about.get("units", ""), steps, name.lower() == "time"

    times = [name for name, one in coordinates.items() if role_of(name, one.attributes) == "time"]
    return max(times, key=evidence) if len(times) > 1 else next(iter(times), None)


def _identifier(coordinates: Mapping[str, Variable], dimension: str | None) -> str | None:
    """The coordinate whose `cf_role` says that it names the stations along a dimension."""
    along = (name for name, one in coordinates.items() if one.dimensions == (dimension,))
    return next((name for name in along if "cf_role" in coordinates[name].attributes), None)


def _values(coordinate: Variable) -> Array:
    if coordinate.stored is None:
        return np.asarray(coordinate.values())
    flat = coordinate.stored().whole().reshape(-1)
    return readable_values(flat, coordinate.attributes).reshape(coordinate.shape)


def _described(coordinate: Variable, values: Array) -> dict[str, str]:
    about = description(coordinate.attributes)
    if values.dtype.kind == "O":  # times are text by now
        about.pop("units", None)
    return about


def _interned(name: str, values: Array) -> Array:
    key = name, values.shape, values.dtype
    known = _IN_USE.get(key)
    if known is not None and known.tobytes() == values.tobytes():
        return known
    _IN_USE[key] = values
    return values
