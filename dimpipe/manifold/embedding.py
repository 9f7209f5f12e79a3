"""What the manifold steps share: fitting on a sample's graph, and placing any row from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np

from dimpipe.algorithms.landmarks import point_dtype, rows_like_points, sample_rows
from dimpipe.algorithms.neighbour_graph import Joining, distinct_rows
from dimpipe.algorithms.neighbours import (
    ApproximateIndex,
    Index,
    Neighbours,
    index_bytes,
    nearest_neighbours,
    quickest_index,
    search_bytes,
)
from dimpipe.algorithms.sampling import draw_rows, gathering_footprint
from dimpipe.algorithms.smallest import ENTRY_BYTES
from dimpipe.core.block import Block
from dimpipe.core.budget import over_budget, spare_bytes
from dimpipe.core.dataset import Dataset
from dimpipe.core.layout import access
from dimpipe.core.recipe import RowMap
from dimpipe.core.session import current, using
from dimpipe.core.step import Step, StepPlan, require_rows
from dimpipe.declare import Count, Seed, doc
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.numerics.arrays import Array, DType
from dimpipe.numerics.eigen import canonical_signs
from dimpipe.numerics.trustworthiness import trustworthiness
from dimpipe.units import counted

_JUDGED_ROWS = 2000
_POOR_TRUSTWORTHINESS = 0.7
# A row this much nearer to a point than to its last neighbour is that point, to rounding.
_COINCIDENT = 1e-4
# The factors of a surface's graph have about this many entries for each edge.
_SURFACE_FILL = 25
_PLACED_AT_ONCE = 1024

Formula = Callable[[Array, Array, Neighbours], Array]
"""From new rows, the fitted points and the rows' neighbours among them, to the rows' places."""


@dataclass(frozen=True, eq=False)
class Layout:
    """The places of the fitted points."""

    places: Array
    joining: Joining


class Embedding(Step):
    factorizes: ClassVar[bool] = True
    dimensions = {
        "embedding": ("fitted_row", "component"),
        "points": ("point", "feature"),
        "point_rows": ("point",),
        "piece_sizes": ("piece",),
        "eigenvalues": ("component",),
    }

    n_components: Annotated[Count, doc("The dimensions of the embedding.")] = 2
    n_neighbors: Annotated[Count, doc("How many nearest rows each row is linked to.")] = 12
    max_rows: Annotated[
        Count, doc("With more rows, it fits on a sample of this many and then places them all.")
    ] = 20_000
    random_state: Seed = None

    def _lay_out(self, points: Array, neighbours: Neighbours) -> Layout:
        """Embed distinct rows, with canonical signs, and learn what `_formula` needs."""
        raise NotImplementedError

    def _formula(self) -> Formula:
        raise NotImplementedError

    def _method(self, rows: int) -> str:
        raise NotImplementedError

    def _working_bytes(self, rows: int) -> int:
        """For `_lay_out`, besides any sparse factors."""
        raise NotImplementedError

    def _formula_bytes(self, rows: int) -> int:
        return 0

    def _linked(self) -> int:
        """How many other rows each fitted row is linked to."""
        return self.checked().n_neighbors

    def plan(self, data: Dataset) -> StepPlan:
        parameters = self.checked()
        require_rows(data, self.name, parameters.n_components + 2)
        rows = min(data.shape[0], parameters.max_rows)
        if rows < parameters.n_components + 2:
            raise JobError(f"{self.name}: {rows} rows are too few to fit on. Raise max_rows.")
        gathering = gathering_footprint(data, rows, point_dtype(data))
        least = self._fitting_bytes(data, rows)
        least += self.factorizes * ENTRY_BYTES * rows * min(_SURFACE_FILL * self._linked(), rows)
        try:
            reading = access(data, replace(gathering, finish=max(least - gathering.held, 0)))
        except BudgetError as refusal:
            work = f"{data.name}: {self.name} on {counted(rows, 'row')} x {data.shape[1]:,}"
            remedy = 'lower max_rows, or put "pca" or "svd" first'
            raise over_budget(work, refusal.needed, remedy) from None
        # How large the factors are is known only from the graph: they may take what is left.
        peak = min(reading.peak + self.factorizes * ENTRY_BYTES * rows**2, current().memory)
        among = "every row" if rows == data.shape[0] else f"a sample of {rows:,} rows"
        model = rows * (data.shape[1] * point_dtype(data).itemsize + 16 * parameters.n_components)
        return StepPlan(
            f"{self._method(rows)}, on {among}",
            1,
            replace(reading, peak=peak),
            output=data.mapped(self._row_map(data, rows, _unplanned)),
            model_bytes=model + self._formula_bytes(rows),
        )

    def _fitting_bytes(self, data: Dataset, rows: int) -> int:
        width, itemsize = data.shape[1], point_dtype(data).itemsize
        # The rows, and a copy of them while repeats are dropped or pieces are joined.
        held = 2 * rows * width * itemsize + search_bytes(rows, width, self._linked(), rows)
        held += index_bytes(rows, width, may_approximate=True) - index_bytes(rows, width)
        return held + max(self._working_bytes(rows), 12 * min(rows, _JUDGED_ROWS) * width)

    def _fit(self, data: Dataset) -> Dataset | None:
        self.plan(data)
        parameters = self.checked()
        seed = parameters.random_state or 0
        positions = draw_rows(data.shape[0], parameters.max_rows, seed)
        points = np.ascontiguousarray(sample_rows(data, positions, False, "drawing rows"))
        self.point_rows_, which = distinct_rows(points)
        if len(self.point_rows_) < parameters.n_components + 2:
            raise DataError(
                f"{data.name}: {self.name} needs {parameters.n_components + 2} distinct rows for "
                f"{counted(parameters.n_components, 'component')}, but found "
                f"{len(self.point_rows_)}. Lower n_components, or give it more rows."
            )
        if len(self.point_rows_) < len(points):
            points = points[self.point_rows_]
        self.points_, self.n_samples_ = points, data.shape[0]
        left = spare_bytes(data) - self._fitting_bytes(data, len(positions))
        with using(reserved=current().memory - left):
            layout = self._lay_out(points, self._neighbours())
        self.embedding_, self.piece_sizes_ = layout.places[which], layout.joining.piece_sizes
        judged = draw_rows(len(points), _JUDGED_ROWS, seed)
        self.trustworthiness_ = trustworthiness(points[judged], layout.places[judged])
        if len(positions) < data.shape[0]:
            return None
        names = self._numbered(parameters.n_components)
        return data.with_values(self.embedding_.astype(data.float_dtype), names)

    def _neighbours(self) -> Neighbours:
        count = min(self._linked(), len(self.points_) - 1)
        index = quickest_index(self.points_, count)
        if isinstance(index, ApproximateIndex):
            self.recall_ = index.recall
        return nearest_neighbours(index, count)

    def _transform(self, data: Dataset) -> Dataset:
        count = min(self._linked(), len(self.points_) - 1)
        index, places = quickest_index(self.points_, count), self.embedding_[self.point_rows_]
        place = partial(_placed, index, count, places, self._formula(), data.float_dtype)
        row_map = self._row_map(data, len(self.points_), place)
        return data.mapped(row_map, self._numbered(row_map.width))

    def _row_map(self, data: Dataset, rows: int, function: Callable[[Block], Array]) -> RowMap:
        width, count, components = data.shape[1], self._linked(), self.checked().n_components
        searching = search_bytes(0, width, count * (count + components), _PLACED_AT_ONCE)
        held = searching + index_bytes(rows, width, may_approximate=True) + 8 * rows * components
        return RowMap(function, components, data.float_dtype, row_bytes=16 * width, held_bytes=held)

    def _names_out(self, names_in: Array) -> Array:
        return self._numbered(self.embedding_.shape[1])

    def findings(self) -> list[str]:
        fitted, distinct = len(self.embedding_), len(self.points_)
        rows = f"all {fitted:,} rows"
        if fitted < self.n_samples_:
            rows = f"a sample of {fitted:,} of the {self.n_samples_:,} rows"
        rows += f" ({distinct:,} distinct)" * (distinct < fitted)
        search = "exact neighbours"
        if hasattr(self, "recall_"):
            search = f"approximate neighbours (recall {self.recall_:.1%})"
        return [
            f"{counted(self.embedding_.shape[1], 'component')} with trustworthiness "
            f"{self.trustworthiness_:.3f}, on {counted(min(distinct, _JUDGED_ROWS), 'row')}",
            f"fitted on {rows}, with {search}",
        ]

    def notices(self) -> list[str]:
        notices, sizes = [], self.piece_sizes_
        if len(sizes) > 1:
            listed = ", ".join(f"{size:,}" for size in sizes[:8]) + ", ..." * (len(sizes) > 8)
            notices.append(
                f"the neighbours fall into {len(sizes):,} pieces (of {listed} rows), which were "
                "joined by their shortest links. Distances between pieces mean little; a larger "
                "n_neighbors may connect them."
            )
        if self.trustworthiness_ < _POOR_TRUSTWORTHINESS:
            notices.append(
                f"trustworthiness is only {self.trustworthiness_:.2f}: rows that lie together in "
                "the embedding often did not before. Raise n_components, or change n_neighbors."
            )
        return notices


def signed(places: Array) -> Array:
    return places * canonical_signs(places.T)


def weighted_mean(weights: Array, places: Array, neighbours: Neighbours) -> Array:
    """Each row's neighbours' places, combined with weights that sum to 1."""
    return np.einsum("ij,ijk->ik", weights, places[neighbours.rows])


def _placed(
    index: Index, count: int, places: Array, formula: Formula, dtype: DType, block: Block
) -> Array:
    rows = rows_like_points(block, False, index.reference.dtype)
    out = np.empty((len(rows), places.shape[1]), dtype)
    for top in range(0, len(rows), _PLACED_AT_ONCE):
        band = np.ascontiguousarray(rows[top : top + _PLACED_AT_ONCE])
        near = index.search(band, count)
        # A row too remote to measure has no neighbours, and gets no number.
        lost = ~np.isfinite(near.distances[:, -1])
        if lost.any():
            raise DataError(
                f"row {block.source_rows[top + int(lost.argmax())]:,}: its values are too large "
                "to square (over 1e150). Rescale or correct them."
            )
        fitted = near.distances[:, :1] <= _COINCIDENT * near.distances[:, -1:]
        found = formula(band, index.reference, near)
        out[top : top + len(band)] = np.where(fitted, places[near.rows[:, 0]], found)
    return out


def _unplanned(block: Block) -> Array:
    raise RuntimeError("an outline is only for planning")
