"""Puts several arrays that have the same rows side by side, as `array: [a, b]` asks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from operator import or_

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.concatenation import concatenate_tables
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import View
from dimpipe.data.grid import Coordinate, Grid
from dimpipe.errors import DataError
from dimpipe.io.request import Request
from dimpipe.storage.beside import BesideSource
from dimpipe.storage.labels import BAND, as_text, in_bands

VARIABLE = "variable"


def read_side_by_side(request: Request, read: Callable[[Request], Dataset]) -> Dataset:
    """`read` opens one array. `columns` and `exclude` apply to each."""
    options = request.options
    arrays: dict[str, Dataset] = {}
    for name in dict.fromkeys(options.array or ()):
        one, optional = request.with_options(array=name), request.optional - {"array"}
        if arrays:  # the labels are the first array's, and the others' ids are only checked
            one, optional = one.with_options(target=None, groups=None), optional | {"ids"}
        arrays[name] = read(replace(one, wanted=None, optional=optional))
    data = _joined(options.path, arrays)
    return data if request.wanted is None else request.wanted.taken_from(data)


def _joined(name: str, arrays: Mapping[str, Dataset]) -> Dataset:
    """The columns of each in turn, with the first one's labels. `var` tells them apart."""
    parts = list(arrays.values())
    for part in parts:
        _check_rows(part, parts[0])
    source = BesideSource([part.source for part in parts], name)
    taken = [
        left + (np.arange(part.shape[1]) if part.view.columns is None else part.view.columns)
        for part, left in zip(parts, source.edges, strict=False)
    ]
    whole = all(part.view.columns is None for part in parts)
    widths = [part.shape[1] for part in parts]
    variable = Annotation(np.repeat(np.arange(len(parts)), widths), np.array(list(arrays), object))
    var = concatenate_tables([part.var for part in parts], widths)
    return replace(
        parts[0],
        source=source,
        view=View(None if whole else np.concatenate(taken)),
        columns=_names(arrays),
        source_columns=None,
        grid=_grid(arrays),
        var=var | Annotations({VARIABLE: variable}),
        source_obs=reduce(or_, (part.source_obs for part in parts[::-1])),
        notices=tuple(dict.fromkeys(text for part in parts for text in part.notices)),
        schema=None,
    )


def _check_rows(part: Dataset, first: Dataset) -> None:
    if part.sparse:
        raise DataError(f'{part.name} is sparse, so it must be the only "array". Name it alone.')
    if part.shape[0] != first.shape[0]:
        raise DataError(
            f"{part.name} has {part.shape[0]:,} rows, but {first.name} has {first.shape[0]:,}. "
            "Arrays side by side need the same rows: cut them to those that they share."
        )
    if part.ids is None or first.ids is None:
        return
    for number, bands in enumerate(zip(in_bands(part.ids), in_bands(first.ids), strict=True)):
        ours, theirs = map(as_text, bands)
        if len(differing := np.flatnonzero(ours != theirs)):
            at = int(differing[0])
            raise DataError(
                f'{part.name}, row {number * BAND + at:,} is "{ours[at]}", but that of '
                f'{first.name} is "{theirs[at]}". Give both the same times or ids, in one order.'
            )


def _names(arrays: Mapping[str, Dataset]) -> Array | None:
    """Names such as `rain:Oslo`, if every array has names."""
    if any(part.columns is None for part in arrays.values()):
        return None
    return np.concatenate([f"{name}:" + np.asarray(part.columns) for name, part in arrays.items()])


def _grid(arrays: Mapping[str, Dataset]) -> Grid:
    """One grid with a leading dimension, if all share it; or else a list of all their cells."""
    grids = [part.grid or Grid.flat(part.shape[1]) for part in arrays.values()]
    names, first = np.array(list(arrays), object), grids[0]
    lefts = accumulate((grid.size for grid in grids), initial=0)
    cells = np.concatenate(
        [left + one.flat_indices for one, left in zip(grids, lefts, strict=False)]
    )
    variables = {
        name: next(iter(grid.variables.values()), {})
        for name, grid in zip(arrays, grids, strict=True)
    }
    if VARIABLE not in first.dimensions and all(_alike(grid, first) for grid in grids):
        return replace(
            first,
            dimensions=(VARIABLE, *first.dimensions),
            shape=(len(grids), *first.shape),
            coordinates={VARIABLE: names, **first.coordinates},
            cells=cells,
            auxiliary={name: one for name, one in first.auxiliary.items() if one.dimensions},
            variables=variables,
        )
    sizes = [grid.size for grid in grids]
    attributes = reduce(or_, (grid.attributes for grid in grids[::-1]))
    places = {name: _in_every_cell(grids, name) for name in attributes}
    places[VARIABLE] = np.repeat(names, sizes)
    auxiliary = {name: Coordinate(("cell",), values) for name, values in places.items()}
    return Grid(("cell",), (sum(sizes),), {}, cells, auxiliary, attributes, variables)


def _alike(grid: Grid, first: Grid) -> bool:
    """Whether they have the same cells. Their scalar levels may differ, as for wind and rain."""
    if (grid.dimensions, grid.shape) != (first.dimensions, first.shape):
        return False
    ours, theirs = (
        {**one.coordinates, **{k: v.values for k, v in one.auxiliary.items() if v.dimensions}}
        for one in (grid, first)
    )
    return ours.keys() == theirs.keys() and all(
        ours[name] is theirs[name] or np.array_equal(ours[name], theirs[name]) for name in ours
    )


def _in_every_cell(grids: Sequence[Grid], name: str) -> Array:
    """A coordinate's values, with gaps for the grids that lack it."""
    each = [
        replace(grid, cells=None).along(name)
        if name in grid.coordinates or name in grid.auxiliary
        else np.full(grid.size, np.nan)
        for grid in grids
    ]
    text = any(values.dtype.kind == "O" for values in each)
    return np.concatenate([as_text(values) for values in each] if text else each)
