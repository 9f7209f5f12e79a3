"""Training and test rows as one matrix, and whole columns of it loaded into memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset, held_bytes
from dimpipe.data.edits import View
from dimpipe.engine.access import Access, access, highest
from dimpipe.engine.executor import current_client
from dimpipe.engine.memory import Footprint, over_budget
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.persist import is_worth_persisting, persist, persisted_bytes, plan_persist
from dimpipe.engine.session import current, holding
from dimpipe.errors import BudgetError
from dimpipe.stats.moments import check_magnitudes
from dimpipe.storage.labels import is_long, stacked
from dimpipe.storage.masks import repeated
from dimpipe.storage.source import Axis

Subset = tuple[int, ...]
"""Column numbers, in increasing order."""

FEWER_ROWS = 'set "max_rows" to work on a sample of the rows'
_ENTRY_BYTES, _LABEL_BYTES = 16, 16


@dataclass(frozen=True, eq=False)
class StackedRows:
    """The rows of some datasets with the same columns, end to end: training rows and new ones."""

    parts: tuple[Dataset, ...]

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def sparse(self) -> bool:
        """Whether every part is sparse, with the same pending shift."""
        shift: Any = self.parts[0].view.shift
        alike = (np.array_equal(part.view.shift, shift) for part in self.parts)  # type: ignore[arg-type]
        return all(part.sparse for part in self.parts) and all(alike)

    def weights(self) -> Array | None:
        """Each row's weight, perhaps lazy. Each part has its own scale, as its blocks do."""
        if all(part.weighting is None for part in self.parts):
            return None
        each = (
            repeated(np.ones(1), part.shape[:1])
            if part.weighting is None
            else part.weighting.scaled()
            for part in self.parts
        )
        return stacked(list(each))

    @property
    def held_bytes(self) -> int:
        return held_bytes(*self.parts)

    def select_columns(self, columns: Array) -> Self:
        return replace(self, parts=tuple(part.select_columns(columns) for part in self.parts))

    def unscaled(self) -> Self:
        return replace(self, parts=tuple(map(unscaled, self.parts)))

    def allowing_missing(self) -> Self:
        return replace(self, parts=tuple(part.allowing_missing() for part in self.parts))

    def for_many_passes(self) -> Self:
        """The same rows, computed once if they are computed, and kept if they are small."""
        parts: list[Dataset] = []
        for part in self.parts:
            with holding(*self.parts, *parts):
                keep = is_worth_persisting(part)
                parts.append(persist(part, label="keeping rows") if keep else part)
        return replace(self, parts=tuple(parts))

    @property
    def kept_bytes(self) -> int:
        """The most that `for_many_passes` adds."""
        return sum(persisted_bytes(part) for part in self.parts if is_worth_persisting(part))

    def plan_for_many_passes(self) -> tuple[Self, Access | None, int]:
        """The meta of `for_many_passes`; how it would read the rows, if at all; and its passes."""
        parts: list[Dataset] = []
        ways = []
        for part in self.parts:
            with holding(*self.parts, *parts):
                plan = plan_persist(part) if is_worth_persisting(part) else None
            parts.append(part if plan is None else plan.rows)
            if plan is not None and plan.rows is not part:
                ways.append(Access(Axis.ROWS, plan.peak))
        return replace(self, parts=tuple(parts)), highest(ways) if ways else None, len(ways)

    def access(self, footprint: Footprint) -> Access:
        ways = []
        for part in self.parts:
            with holding(*self.parts):
                ways.append(access(part, footprint))
        return highest(ways)

    def reduce(
        self,
        summarize: Callable[[Block], Any],
        footprint: Footprint,
        label: str,
        *,
        pure: bool = True,
    ) -> Any:
        """As `reduce_blocks`, with each block's `rows` counted from the start of the first part."""
        total, first = None, 0
        for part in self.parts:
            with holding(*self.parts):
                moved = partial(_moved, summarize, first)
                summary = reduce_blocks(part, moved, footprint, label=label, pure=pure)
            if total is None:
                total = summary
            else:
                total += summary
            first += part.shape[0]
        return total

    def room_for(self, footprint: Footprint, work: str) -> Access:
        """Like `access`, but a refusal names this work and suggests `max_rows`."""
        try:
            return self.access(footprint)
        except BudgetError as refusal:
            raise over_budget(f"{self.name}: {work}", refusal.needed, FEWER_ROWS) from None


def unscaled(data: Dataset) -> Dataset:
    """The dataset without its pending shift and scale."""
    return replace(data, view=replace(data.view, shift=None, scale=None), moments=None)


def _moved(summarize: Callable[[Block], Any], by: int, block: Block) -> Any:
    return summarize(replace(block, rows=slice(block.rows.start + by, block.rows.stop + by)))


def table_footprint(rows: int, columns: int, dtype: DType, working: int = 0) -> Footprint:
    # The blocks' pieces and the joined array are both alive for a moment.
    held = 2 * rows * columns * dtype.itemsize
    # What loads the values of so many rows loads their lazy target, weights and folds too.
    held += _LABEL_BYTES * rows if is_long(rows) else 0
    return Footprint(cell=dtype.itemsize, held=held, finish=working, densifies=True)


def holding_footprint(rows: StackedRows, working: int = 0) -> Footprint:
    """The footprint of loading all the values, as CSR if the rows are sparse."""
    if not rows.sparse:
        return table_footprint(*rows.shape, FLOAT64, working)
    # A choice of columns may hold nearly all of the entries.
    whole = (replace(part, view=View()) for part in rows.parts)
    cells = sum(math.prod(part.shape) * (part.density or 0) for part in whole)
    cells = min(cells, math.prod(rows.shape))
    return Footprint(held=3 * round(_ENTRY_BYTES * cells), finish=working)


def gather_columns(rows: StackedRows, dtype: DType = FLOAT64, spare: int = 0) -> Array:
    """Every value, as columns x rows, followed by so many `spare` columns of zeros."""
    table = np.zeros((rows.shape[1] + spare, rows.shape[0]), dtype)
    # Threads fill the table in place; workers have to send their parts.
    in_place = current_client() is None
    summarize = partial(_transposed, dtype, table if in_place else None)
    footprint = table_footprint(*rows.shape, dtype)
    parts = rows.reduce(summarize, footprint, "loading columns", pure=not in_place)
    while parts:
        span, values = parts.pop()
        table[: len(values), span[0] : span[1]] = values
    highest, lowest = (
        end.reduce(table[: rows.shape[1]], axis=1, initial=0) for end in (np.fmax, np.fmin)
    )
    check_magnitudes(unscaled(rows.parts[0]), np.maximum(highest, -lowest.astype(float)))
    return table


def gather_sparse(rows: StackedRows) -> tuple[Matrix, Array]:
    """Every row as CSR, and the pending shift, which has not been subtracted."""
    parts = rows.reduce(_unshifted, holding_footprint(rows), "loading rows")
    values, view = scipy.sparse.vstack(parts, format="csr"), rows.parts[0].view
    check_magnitudes(unscaled(rows.parts[0]), np.nan_to_num(abs(values).max(axis=0).toarray()))
    shift = np.zeros(rows.shape[1]) if view.shift is None else view.shift
    return values, shift if view.scale is None else shift / view.scale


def _unshifted(block: Block) -> list[Matrix]:
    return [replace(block, shift=None).values(FLOAT64)]


def _transposed(dtype: DType, out: Array | None, block: Block) -> list[tuple[Any, Array]]:
    if out is None:
        return [((block.rows.start, block.rows.stop), block.dense(dtype).T.copy())]
    out[: block.shape[1], block.rows] = block.dense(dtype).T
    return []


@dataclass(frozen=True, eq=False)
class LoadedColumns:
    columns: Array
    """The columns' numbers, in increasing order."""
    values: Matrix
    """Columns x rows."""

    def places(self, columns: Sequence[int] | Array) -> Array:
        return np.searchsorted(self.columns, columns)


@dataclass(eq=False)
class ColumnLoader:
    """Loads columns as batches of subsets need them, and keeps the last load."""

    rows: StackedRows
    working: Callable[[int], int]
    """The memory that work on a subset of some size takes, in all threads together."""
    dtype: DType = FLOAT64
    loaded: LoadedColumns | None = field(default=None, init=False)

    def plan(self, size: int, *, alone: bool = False) -> Access:
        """If a subset is scored `alone`, no other columns are loaded with it."""
        least = self._access(size, size)
        widest = size if alone else self._widest(size)
        return least if widest == size else self._access(widest, size)

    def holding(self, subsets: Sequence[Subset]) -> Iterator[tuple[LoadedColumns, range]]:
        """Loads of columns, each with the range of the subsets that it serves."""
        size = max(map(len, subsets))
        self._access(size, size)
        widest, width = self._widest(size), self.rows.shape[1]
        if widest == width and (len(subsets) > 1 or self.loaded is not None):
            yield self._load(set(range(width))), range(len(subsets))
            return
        start, columns = 0, set[int]()
        for place, subset in enumerate(subsets):
            if len(columns) + len(set(subset) - columns) > widest:
                yield self._load(columns), range(start, place)
                start, columns = place, set()
            columns.update(subset)
        yield self._load(columns), range(start, len(subsets))

    def _access(self, columns: int, size: int) -> Access:
        height = self.rows.shape[0]
        footprint = table_footprint(height, columns, self.dtype, self.working(size))
        work = f"working on {size:,} columns of {height:,} rows in memory"
        return self.rows.room_for(footprint, work)

    def _widest(self, size: int) -> int:
        """The most columns that fit."""
        height, width = self.rows.shape
        free = current().memory - self._access(size, size).peak
        column = table_footprint(height, 1, self.dtype).held
        return min(width, size + max(int(0.8 * free) // column, 0))

    def _load(self, wanted: set[int]) -> LoadedColumns:
        if self.loaded is None or not wanted <= set(self.loaded.columns.tolist()):
            self.loaded = None
            columns = np.array(sorted(wanted), np.intp)
            values = gather_columns(self.rows.select_columns(columns), self.dtype)
            self.loaded = LoadedColumns(columns, values)
        return self.loaded


class SparseColumnLoader(ColumnLoader):
    """A loader for sparse rows with no shift, which are loaded whole and stay CSR."""

    def plan(self, size: int, *, alone: bool = False) -> Access:
        footprint = holding_footprint(self.rows, self.working(size))
        return self.rows.room_for(footprint, f"working on {self.rows.shape[0]:,} rows in memory")

    def holding(self, subsets: Sequence[Subset]) -> Iterator[tuple[LoadedColumns, range]]:
        self.plan(max(map(len, subsets)))
        if self.loaded is None:
            values, _ = gather_sparse(self.rows)
            self.loaded = LoadedColumns(np.arange(values.shape[1]), values.T.tocsr())
        yield self.loaded, range(len(subsets))
