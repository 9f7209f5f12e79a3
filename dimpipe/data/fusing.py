"""Rewrites a dataset's chain of row edits: as it was before some, or as fewer, compiled loops."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array, DType, Matrix, csr_view, unsigned
from dimpipe.data.bad_values import BadValueError
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import BlockReader, RowMap, Stage, View
from dimpipe.data.row_edits import Clipping, Edited, Filling, Logarithm, Scaling
from dimpipe.storage.source import Axis
from dimpipe.units import MB

# On less than this, loading Numba takes longer than its loops save.
LEAST_FUSED_BYTES = 200 * MB
# One loop makes any of these edits, in this order.
_ORDER = Scaling, Logarithm, Clipping
_POWERS = {"sum": 0.0, "l1": 1.0, "l2": 2.0, "max": np.inf}


def before(data: Dataset, *kinds: type, most: int | None = None) -> Dataset:
    """The same rows and columns, without their last edits, as far as those are of these kinds."""
    for stage in data.stages[::-1][:most]:
        if not (isinstance(_edit_of(stage.row_map), kinds) and _only_chooses(data.view)):
            break
        earlier = Dataset(data.source, stages=data.stages[:-1], view=stage.view)
        if data.view.columns is not None:
            earlier = earlier.select_columns(data.view.columns)
        data = replace(data, stages=earlier.stages, view=earlier.view, moments=None)
    return data


def filled_by_source(data: Dataset) -> Dataset:
    """The same values for a pass by columns, with any filling of gaps left to a source that can."""
    if len(data.stages) != 1 or not _only_chooses(data.first_view):
        return data
    if not isinstance(filling := data.stages[0].row_map.function, Filling):
        return data
    fill = filling.values if data.view.columns is None else filling.values[data.view.columns]
    if (source := data.source.filled(data.stored_columns(), fill)) is None:
        return data
    source.reader_bytes = data.source.reader_bytes
    return replace(data, source=source, stages=(), view=replace(data.view, columns=None))


def is_fused(data: Dataset) -> bool:
    return data.source.density is not None and data.source.nbytes >= LEAST_FUSED_BYTES


def fused(data: Dataset) -> Dataset:
    """The same values, with one loop for each run of edits and choices of sparse columns.

    A loop edits only the entries that come out. It raises `FloatingPointError` at values that need
    more care, and a bad value's place is lost, so the plain edits must stand behind it.
    """
    view, *views = *(stage.view for stage in data.stages), data.view
    if not is_fused(data) or any(map(_repeats_columns, [view, *views])):
        return data
    stages, maps = [], [stage.row_map for stage in data.stages]
    width, dtype, density = data.source.shape[1], data.source.dtype, data.source.density or 0
    while view.shift is None:
        first, chosen = view, np.arange(width if view.columns is None else len(view.columns))
        edits: dict[type, Any] = {}
        allows_gaps = True
        for kind in _ORDER:
            if maps and isinstance(_edit_of(maps[0]), kind) and (not edits or _only_chooses(view)):
                allows_gaps &= view.allow_missing
                dtype, edits[kind], view = maps[0].dtype, _edit_of(maps.pop(0)), views.pop(0)
                chosen = chosen if view.columns is None else chosen[view.columns]
        if not edits and first.columns is None:
            break
        loop = _Loop.of(width, first if edits else View(first.columns), chosen, edits, view, dtype)
        # Gaps in columns that are left out are no fault. The output is checked as ever.
        entry = View(allow_missing=first.allow_missing or first.columns is not None)
        # Memory must allow for every entry being in the chosen columns.
        width, density = len(chosen), min(density * width / len(chosen), 1)
        stages.append(Stage(entry, RowMap(loop, width, dtype, density)))
        # A gap that one of the edits would have refused must not reach a step that fills it.
        view = replace(view, columns=None, allow_missing=allows_gaps and view.allow_missing)
    *views, view = view, *views
    return replace(data, stages=(*stages, *map(Stage, views, maps)), view=view) if stages else data


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedReader(BlockReader):
    """Makes blocks by the `fused` edits, and by its plain ones wherever those give up."""

    quick: BlockReader

    def _row_block(self, *arguments: Any) -> Block:
        try:
            return self.quick._row_block(*arguments)
        except (FloatingPointError, BadValueError):
            return super()._row_block(*arguments)


def with_fused_edits(reader: BlockReader, data: Dataset) -> BlockReader:
    if reader.axis is Axis.COLUMNS or (quick := fused(data)) is data:
        return reader
    return FusedReader(**vars(reader), quick=replace(reader, stages=quick.stages, view=quick.view))


@dataclass(frozen=True, eq=False)
class _Loop:
    """The function of a fused row map. It holds the arguments of the loops in `entry_loops`."""

    width: int
    dtype: DType
    places: Array
    factors: Array
    scale: Array
    scaling: Scaling | None
    logarithm: bool
    bounds: Array

    @classmethod
    def of(
        cls,
        width: int,
        first: View,
        chosen: Array,
        edits: dict[type, Any],
        last: View,
        dtype: DType,
    ) -> Self:
        """`chosen` are the columns that come out, among those that the `first` view takes."""
        taken = np.arange(width) if first.columns is None else first.columns
        places, factors, bounds = np.full(width, -1, np.int32), np.zeros(width), np.empty((0, 2))
        places[taken[chosen]] = np.arange(len(chosen))
        factors[taken] = 1 if first.scale is None else 1 / first.scale
        if clipping := edits.get(Clipping):
            bounds = np.column_stack([clipping.low, clipping.high])
            bounds = bounds if last.columns is None else bounds[last.columns]
        return cls(
            len(chosen),
            dtype,
            places[:0] if np.array_equal(places, np.arange(width)) else places,
            factors[:0] if (factors == 1).all() else factors,
            np.empty(0) if first.scale is None else first.scale[chosen].astype(float),
            edits.get(Scaling),
            Logarithm in edits,
            bounds,
        )

    def __call__(self, block: Block) -> Matrix:
        from dimpipe.arrays.entry_loops import edit_entries, row_divisors

        rows, space, divisors = block.raw, block.workspace, np.ones(block.shape[0])
        parts = rows.data, unsigned(rows.indices), rows.indptr
        if self.scaling:
            power = _POWERS[self.scaling.measure]
            row_divisors(*parts, self.factors, power, self.scaling.size, divisors)
            if not np.isfinite(divisors).all():
                raise FloatingPointError
        data, indices = space.array("entries", rows.data.shape, self.dtype), rows.indices
        if len(self.places):
            indices = space.array("indices", indices.shape, indices.dtype)
        elif not indices.flags.writeable:  # the loop would not write them, but Numba cannot tell
            indices = indices.copy()
        edits = self.places, self.scale, divisors, self.logarithm, self.bounds
        indptr = edit_entries(*parts, *edits, data, unsigned(indices))
        return csr_view(data[: indptr[-1]], indices[: indptr[-1]], indptr, self.width)


def _edit_of(row_map: RowMap) -> Any:
    return row_map.function.edit if isinstance(row_map.function, Edited) else None


def _only_chooses(view: View) -> bool:
    return view.shift is None and view.scale is None


def _repeats_columns(view: View) -> bool:
    return view.columns is not None and bool(np.bincount(view.columns).max(initial=0) != 1)
