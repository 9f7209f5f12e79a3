"""A matrix that is read block by block, with its labels and the edits pending on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType, Matrix
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import as_dense
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.edits import RowMap, Stage, View, traced_columns
from dimpipe.data.grid import Grid
from dimpipe.data.schema import Category, Schema
from dimpipe.data.weighting import Weighting
from dimpipe.errors import DataError
from dimpipe.registry import COLLECT, TO_DASK, resolve
from dimpipe.storage.labels import StoredLabels, held_if_short
from dimpipe.storage.masks import count_true, is_among, narrowed_mask, selected, true_rows
from dimpipe.storage.source import Axis, MemorySource, Source
from dimpipe.units import counted

ROW_LABELS = ("ids", "target", "groups", "weights")
# The size of a column's name, as a short Python string.
_NAME_BYTES = 72


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Rows are samples and columns are features. An edit returns a new dataset, reading nothing.

    Values are those of `source`, less the rows that `keep` drops, through each of the `stages`,
    and then through `view`. Labels describe the rows and columns that come out.
    """

    source: Source
    columns: Array | None = None
    """The columns' names."""
    ids: Array | None = None
    """This and every other vector of the rows is `StoredLabels`, a lazy array, if they are many."""
    target: Array | None = None
    groups: Array | None = None
    notices: tuple[str, ...] = ()
    """What the reader left out or assumed."""
    keep: Array | None = None
    """A mask over the source's rows."""
    stages: tuple[Stage, ...] = ()
    view: View = field(default_factory=View)
    moments: Moments | None = None
    """The moments of the values that come out, if a pass has found them."""
    source_columns: Array | None = None
    """The source's own column names, for messages, once `columns` no longer holds them."""
    grid: Grid | None = None
    """The columns' positions in a map or an image, or in a file whose columns have no names."""
    task: Literal["classification", "regression"] | None = None
    """What the target is, if its values leave that open and a prescan has settled it."""
    duplicates: Array | None = None
    """For each row, a number that it shares with its copies. None if no row has a copy."""
    duplicates_known: bool = False
    """Whether a prescan has looked for copies."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Table columns that are named like ids, if the reader was asked for them. Like `ids`."""
    weights: Array | None = None
    """Of the rows: finite, and not negative. Like `ids`, many stay on disk."""
    source_obs: Annotations = field(default_factory=Annotations)
    """The annotations of the source's rows, whichever are kept. `Block.read` takes these."""
    var: Annotations = field(default_factory=Annotations)
    """The annotations of the columns."""
    carried: tuple[str, ...] = ()
    """The names in `obs` that the user wants beside the result."""
    own_obs: tuple[str, ...] = ()
    """The names in `obs` that the format states of its rows, such as their time."""
    schema: Schema | None = None
    """What the columns were in a table."""
    input_rows: StoredLabels | None = None
    """If the source was computed: the number that each of its rows has in the input."""
    counted: Array | None = None
    """If these are `counted_rows` of another dataset, a mask of them among its rows."""
    weighting: Weighting | None = None
    """`weights` as methods use them. It follows from those; as a field, its sums outlive edits."""
    targets: Array | None = None
    """Rows x numbers, in place of `target` if there are several. Like `ids`, many stay on disk."""

    def __post_init__(self) -> None:
        if self.weights is not (self.weighting and self.weighting.given):
            weighting = None if self.weights is None else Weighting(self.weights)
            object.__setattr__(self, "weighting", weighting)
            object.__setattr__(self, "moments", None)  # they were found under other weights

    def __repr__(self) -> str:
        return f"<Dataset {self.name}: {self.describe()}>"

    def describe(self) -> str:
        kind = f"sparse {self.dtype}" if self.sparse else self.dtype
        return f"{counted(self.shape[0], 'row')} x {counted(self.shape[1], 'column')}, {kind}"

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def obs(self) -> Annotations:
        """The annotations of the rows."""
        return self.source_obs if self.keep is None else self.source_obs.select(self.keep)

    @property
    def categories(self) -> tuple[Category, ...]:
        """The categorical columns that have indicators among the features."""
        return self.schema.used_categories if self.schema else ()

    @property
    def has_stored_values(self) -> bool:
        """Whether the values are the source's own, whichever rows and columns are chosen."""
        return not self.stages and self.view.shift is None and self.view.scale is None

    def gap_indicators(self) -> Array:
        """A mask of the columns that mark where a categorical one has no level."""
        marks = [category.indicators[-1] for category in self.categories if category.has_gaps]
        if self.columns is None or not (marks and self.has_stored_values):
            return np.zeros(self.shape[1], bool)
        return np.isin(self.columns, marks)

    def rows_left_in(self, later: "Dataset") -> Array:
        """A mask of the rows that a dataset made from this one still has."""
        return is_among(self.row_numbers(), later.row_numbers())

    def kept(self, values: Any) -> Any:
        """Of a vector or an annotation of the source's rows, the part for these rows."""
        if self.keep is None:
            return values
        if isinstance(values, Annotation):
            return values.select(self.keep)
        return selected(values, self.keep)

    def row_numbers(self) -> Any:
        """Each row's number in the input, as lazy labels."""
        numbers = self.input_rows or StoredLabels(np.arange, self.source.shape[0])
        return numbers if self.keep is None else numbers[self.keep]

    def place_of(self, row: int) -> str:
        """Where one of the rows is, for messages."""
        stored = row if self.keep is None else int(true_rows(self.keep)[row])
        return f"{self.name}, {self.source.describe_row(stored)}"

    def variable_names(self) -> Array | None:
        """The columns' names, with one for all the indicators of a category."""
        if self.schema is None or self.columns is None:
            return self.columns
        return self.schema.variable_names(self.columns)

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.source.shape[0] if self.keep is None else count_true(self.keep)
        if self.view.columns is not None:
            return rows, len(self.view.columns)
        return rows, self.stages[-1].row_map.width if self.stages else self.source.shape[1]

    @property
    def total_weight(self) -> float:
        """The sum of whole weights, or else the number of rows that count."""
        return self.shape[0] if self.weighting is None else self.weighting.totals.total

    @property
    def effective_size(self) -> float:
        """The number of independent rows that a test may assume."""
        return self.shape[0] if self.weighting is None else self.weighting.totals.effective

    @property
    def dtype(self) -> DType:
        """The type of the values before any pending shift and scale."""
        return self.stages[-1].row_map.dtype if self.stages else self.source.dtype

    @property
    def float_dtype(self) -> DType:
        """The type of rows computed from these: float32 stays, all else becomes float64."""
        return FLOAT32 if self.dtype.kind == "f" and self.dtype.itemsize <= 4 else FLOAT64

    @property
    def density(self) -> float | None:
        if self.view.density is not None:
            return self.view.density
        return self.stages[-1].row_map.density if self.stages else self.source.density

    @property
    def sparse(self) -> bool:
        """Whether blocks hold CSR, perhaps under a pending shift."""
        return self.density is not None

    @property
    def first_view(self) -> View:
        """The view that applies to the source itself, before any row map."""
        return self.stages[0].view if self.stages else self.view

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The directions in which a pass can advance. Most row maps need whole rows."""
        by_column = all(stage.row_map.by_column for stage in self.stages)
        dense = self.source.density is None and not self.sparse
        return (
            (Axis.ROWS, Axis.COLUMNS) if not self.stages or (by_column and dense) else (Axis.ROWS,)
        )

    def stored_columns(self) -> Array:
        """Each column's number in the source. Only for a dataset that can be read by columns."""
        return traced_columns(self.stages, self.view, np.arange(self.shape[1]))[0]

    @property
    def held_bytes(self) -> int:
        """Memory that stays in use for as long as this dataset does."""
        return held_bytes(self)

    def to_numpy(self) -> Array:
        """All the values, in memory."""
        return as_dense(resolve(COLLECT)(self))

    def to_dask(self) -> Any:
        """The values as a lazy Dask array."""
        return resolve(TO_DASK)(self)

    def rescaled(self, shift: Array | None, scale: Array | None = None) -> Self:
        """The values `(x - shift) / scale`."""
        old = self.view
        new_shift, new_scale = old.shift, old.scale
        if shift is not None:
            stored = shift if old.scale is None else shift * old.scale
            new_shift = stored if old.shift is None else old.shift + stored
        if scale is not None:
            new_scale = scale if old.scale is None else old.scale * scale
        return replace(
            self,
            view=replace(old, shift=new_shift, scale=new_scale, shifts_products=False),
            moments=self.moments and self.moments.rescaled(shift, scale),
        )

    def select_columns(self, columns: Sequence[int] | Array) -> Self:
        """The columns at these positions, in this order."""
        chosen, old = np.asarray(columns, dtype=np.intp), self.view
        if np.array_equal(chosen, np.arange(self.shape[1])):
            return self
        stored = chosen if old.columns is None else old.columns[chosen]
        return replace(
            self,
            view=View(
                stored, _pick(old.shift, chosen), _pick(old.scale, chosen), old.allow_missing
            ),
            columns=_pick(self.columns, chosen),
            grid=self.grid and self.grid.select(chosen),
            var=self.var.select(chosen),
            schema=self.schema and self.schema.select(chosen),
            source_columns=self.stored_names(),
            moments=self.moments and self.moments.select(chosen),
        )

    def select_rows(self, mask: Array) -> Self:
        """The rows where `mask` is true."""
        keep = narrowed_mask(self.keep, mask := held_if_short(mask))
        labels: dict[str, Any] = {"ids": selected(self.ids, mask)}
        for name in ("target", "targets", "groups", "weights", "duplicates"):
            labels[name] = held_if_short(selected(getattr(self, name), mask))
        keys = {name: selected(values, mask) for name, values in self.keys.items()}
        count_true(keep)  # once, here, and not in each task that is sent the dataset
        return replace(self, keep=keep, moments=None, counted=None, keys=keys, **labels)

    def counted_rows(self) -> Self:
        """The rows whose weight is not zero. Fits and scores see no others."""
        if self.weighting is None or self.weighting.totals.rows == self.shape[0]:
            return self
        if not self.weighting.totals.rows:
            raise DataError(f"{self.name}: every row has a weight of zero. Check the weights.")
        counted = self.weighting.counted()
        rows = self.select_rows(counted)
        return replace(rows, moments=self.moments, counted=counted)

    def with_rows_of(self, other: Self) -> Self:
        """These edits, on the rows that `other` keeps of the same source."""
        names = *ROW_LABELS, "targets", "keep", "keys", "duplicates", "weighting", "counted"
        return replace(self, **{name: getattr(other, name) for name in names})

    def labelled(self, label: str, values: Any) -> Self:
        """The same values, with these as one of `ROW_LABELS`."""
        changes: dict[str, Any] = {label: values}
        return replace(self, **changes)

    def with_notices(self, *notices: str) -> Self:
        return replace(self, notices=(*self.notices, *notices)) if notices else self

    def allowing_missing(self) -> Self:
        """The same values, with NaN handed to the method instead of refused."""
        return replace(self, view=replace(self.view, allow_missing=True))

    def shifting_products(self) -> Self:
        """The same values, with `(x - shift) @ f` found as `x @ f - shift @ f`, as for CSR."""
        return replace(self, view=replace(self.view, shifts_products=True))

    def mapped(self, row_map: RowMap, columns: Array | None = None) -> Self:
        """New rows, computed from these each time they are read."""
        return replace(
            self,
            stages=(*self.stages, Stage(self.view, row_map)),
            view=View(),
            columns=columns,
            source_columns=self.stored_names(),
            moments=None,
            **self._about_columns(columns, row_map.width),
        )

    def meta(self, width: int, dtype: DType | None = None) -> Self:
        """For plans: like the rows of this width that a step would compute, but unreadable."""
        dtype = dtype or self.float_dtype
        held = 8 * width * self.shape[1]
        return self.mapped(RowMap(_unreadable, width, dtype, row_bytes=8 * width, held_bytes=held))

    def with_values(self, values: Source | Matrix, columns: Array | None = None) -> Self:
        """A dataset of these computed values, with the same row labels and no pending edits."""
        if not isinstance(values, Source):
            values = MemorySource(values, self.name, owned=True)
        values.reader_bytes = self.source.reader_bytes
        about = self._about_columns(columns, values.shape[1])
        # Computed values are not the file's, so they cannot be given its types.
        if about["schema"] is not None and not self.has_stored_values:
            about["schema"] = replace(about["schema"], types=np.full(values.shape[1], "", object))
        return replace(
            self,
            source=values,
            columns=columns,
            keep=None,
            stages=(),
            view=View(),
            moments=None,
            source_columns=None,
            keys={},
            source_obs=self.obs,
            input_rows=self.row_numbers(),
            **about,
        )

    def _about_columns(self, columns: Array | None, width: int) -> dict[str, Any]:
        """What is known of the columns of new values: the same, if they are the same columns."""
        if columns is self.columns and width == self.shape[1]:
            return {"grid": self.grid, "var": self.var, "schema": self.schema}
        return {"grid": None, "var": Annotations(), "schema": None}

    def stored_names(self) -> Array | None:
        """The source's own column names."""
        untouched = not self.stages and self.view.columns is None and self.source_columns is None
        return self.columns if untouched else self.source_columns


def held_bytes(*datasets: Dataset) -> int:
    """The memory of these datasets' sources, row maps and labels. What they share counts once."""
    sizes: dict[int, int] = {}
    for data in datasets:
        sizes[id(data.source)] = data.source.resident_bytes
        sizes |= {id(stage.row_map): stage.row_map.held_bytes for stage in data.stages}
        labels = [*(getattr(data, label) for label in ROW_LABELS), data.keep, data.duplicates]
        labels.append(data.targets)
        sizes |= {id(one): one.nbytes for one in [*labels, *data.keys.values()] if one is not None}
        if data.columns is not None:
            sizes[id(data.columns)] = data.columns.nbytes + _NAME_BYTES * len(data.columns)
    return sum(sizes.values()) + max(data.source.reader_bytes for data in datasets)


def _pick(values: Array | None, chosen: Array) -> Array | None:
    return None if values is None else values[chosen]


def _unreadable(block: object) -> Matrix:
    raise RuntimeError("a meta is only for planning")
