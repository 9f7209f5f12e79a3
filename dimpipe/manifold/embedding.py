"""What the manifold steps share: fitting on a sample's graph, and placing any row from it."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix
from dimpipe.base.step import Step, StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.engine.access import access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import over_budget, spare_bytes
from dimpipe.engine.rows import stays_sparse
from dimpipe.engine.session import current, using
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.linalg.eigen import canonical_signs
from dimpipe.manifold.collapse import COLLAPSED, NARROW, isolated_rows, narrow_axes, remote_rows
from dimpipe.manifold.connectivity import Joining
from dimpipe.manifold.eigensolver.smallest import ENTRY_BYTES
from dimpipe.manifold.graph import Graph
from dimpipe.manifold.placing import PLACED_AT_ONCE, Formula, Placing
from dimpipe.manifold.trustworthiness import trustworthiness
from dimpipe.neighbors.approximate import approximation_bytes, quickest_index
from dimpipe.neighbors.exact import Neighbours, search_bytes
from dimpipe.neighbors.search import own_search_bytes
from dimpipe.params import Count, Seed, doc
from dimpipe.stats.landmarks import point_dtype, row_bytes, sample_rows, suits_sparse_points
from dimpipe.stats.sampling import draw_rows, gathering_footprint
from dimpipe.units import counted, first_few

_JUDGED_ROWS = 2000
_POOR_TRUSTWORTHINESS = 0.7
# For each try at a fit that does not collapse. The second only leaves out the remote rows.
_STIFFNESSES = (0, 0, 0.01, 0.1, 1, 1)
# The factors of a surface's graph have about this many entries for each edge.
_SURFACE_FILL = 25
# A stored entry of a sparse point, with its copies in a search, weighs as much as this many cells.
_CELLS_PER_ENTRY = 6
# For each column of sparse points, in each thread: the origin, and places in two lists.
_SPARSE_COLUMN_BYTES = 40


@dataclass(frozen=True, eq=False)
class Layout:
    """The places of the fitted points."""

    places: Array
    joining: Joining


class Embedding(Step):
    factorizes: ClassVar[bool] = True
    bent_by_outliers: ClassVar[bool] = False
    """Whether a row far from all others distorts the rest, even if it takes over no axis."""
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

    def _lay_out(self, points: Matrix, neighbours: Neighbours, stiffness: float) -> Layout:
        """Embed distinct rows, with canonical signs, and learn what `_formula` needs.

        `stiffness`, from 0 to 1, holds neighbours together in a method that lets them part.
        """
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
        sparse = suits_sparse_points(data)
        model = rows * (row_bytes(data, sparse) * point_dtype(data).itemsize // 8)
        return StepPlan(
            f"{self._method(rows)}, on {among}",
            1,
            replace(reading, peak=peak),
            output=data.mapped(self._row_map(data, rows, _entries(data))),
            model_bytes=model + 16 * rows * parameters.n_components + self._formula_bytes(rows),
        )

    def _fitting_bytes(self, data: Dataset, rows: int) -> int:
        width, besides = _search_size(data, rows, _entries(data))
        # The rows, and a copy of them while repeats are dropped or pieces are joined.
        held = 2 * rows * width * point_dtype(data).itemsize + besides
        held += own_search_bytes(rows, width, self._linked())
        return held + max(self._working_bytes(rows), 12 * min(rows, _JUDGED_ROWS) * width)

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        parameters = self.checked()
        seed = parameters.random_state or 0
        positions = draw_rows(data.shape[0], parameters.max_rows, seed)
        sparse = suits_sparse_points(data)
        graph = Graph(sample_rows(data, positions, sparse, "drawing rows"), self._linked())
        self.n_samples_ = data.shape[0]
        left = spare_bytes(data) - self._fitting_bytes(data, len(positions))
        with using(reserved=current().memory - left):
            self._merge_rows(data, graph)
            layout = self._spread_layout(data, graph)
            self._place_drawn_rows(graph, layout, positions)
        self.piece_sizes_ = layout.joining.piece_sizes
        if graph.recall is not None:
            self.recall_ = graph.recall
        judged = graph.sample(_JUDGED_ROWS, seed)
        self.trustworthiness_ = trustworthiness(judged.rows, self.embedding_[judged.positions])
        if len(positions) < data.shape[0]:
            return None
        names = self._numbered(parameters.n_components)
        return data.with_values(self.embedding_.astype(data.float_dtype), names)

    def _merge_rows(self, data: Dataset, graph: Graph) -> None:
        """Leaves one row of each set of repeats, and of each clump."""
        components = self.checked().n_components
        distinct = graph.drop_repeats(components + 2)
        if distinct < components + 2:
            raise DataError(
                f"{data.name}: {self.name} needs {components + 2} distinct rows for "
                f"{counted(components, 'component')}, but found {distinct}. "
                "Lower n_components, or give it more rows."
            )
        graph.merge_clumps(components + 2)
        self.n_merged_ = distinct - len(graph.positions)

    def _spread_layout(self, data: Dataset, graph: Graph) -> Layout:
        """Fits again, without the rows that take over an axis and more stiffly, until none do."""
        if self.bent_by_outliers and (isolated := isolated_rows(graph.neighbours)).any():
            graph.leave_out(isolated)
        for tries, stiffness in enumerate(_STIFFNESSES, 1):
            layout = self._lay_out(graph.points, graph.neighbours, stiffness)
            narrow = narrow_axes(layout.places, graph.neighbours, NARROW)
            if not narrow or tries == len(_STIFFNESSES):
                break
            remote = remote_rows(layout.places[:, narrow], graph.neighbours)
            if np.count_nonzero(~remote) < self.checked().n_components + 2:
                break
            if remote.any():
                graph.leave_out(remote)
        self.n_remote_ = sum(len(part.positions) for part in graph.remote)
        if collapsed := narrow_axes(layout.places, graph.neighbours, COLLAPSED):
            raise DataError(
                f"{data.name}: {self.name} collapsed: a few rows take up component {collapsed[0]}, "
                f"and the rest lie in a heap. {self._collapse_remedy()}"
            )
        return layout

    def _collapse_remedy(self) -> str:
        return 'Raise n_neighbors, or shorten the columns\' tails with a step such as "log1p".'

    def _place_drawn_rows(self, graph: Graph, layout: Layout, source_rows: Array) -> None:
        """Rows that were left out of the graph are placed as new rows are."""
        self.points_, self.point_rows_ = graph.points, graph.positions
        self.embedding_ = np.empty((len(source_rows), layout.places.shape[1]))
        self.embedding_[graph.positions] = layout.places
        if left_out := graph.merged + graph.remote:
            placing = self._placing(FLOAT64)
            for part in left_out:
                places = placing.place(part.rows, source_rows[part.positions])
                self.embedding_[part.positions] = places
        self.embedding_ = self.embedding_[graph.originals]

    def _placing(self, dtype: DType) -> Placing:
        places = self.embedding_[self.point_rows_]
        count = min(self._linked(), len(places) - 1)
        return Placing(quickest_index(self.points_, count), count, places, self._formula(), dtype)

    def _transform(self, data: Dataset) -> Dataset:
        points, size = self.points_, len(self.point_rows_)
        entries = None if isinstance(points, np.ndarray) else points.nnz / size
        placing = self._placing(data.float_dtype)
        row_map = replace(self._row_map(data, size, entries), function=placing)
        return data.mapped(row_map, self._numbered(row_map.width))

    def _row_map(self, data: Dataset, rows: int, entries: float | None) -> RowMap:
        """What placing rows costs. `entries` are those of a point, if the points are sparse."""
        count, components = self._linked(), self.checked().n_components
        width, besides = _search_size(data, rows, entries)
        held = search_bytes(rows, width, count * (count + components), PLACED_AT_ONCE)
        return replace(
            data.meta(components).stages[-1].row_map,
            row_bytes=2 * row_bytes(data, entries is not None and stays_sparse(data)),
            held_bytes=held + besides + 8 * rows * components,
        )

    def _names_out(self, names_in: Array) -> Array:
        return self._numbered(self.embedding_.shape[1])

    def quality(self) -> str:
        return f"a trustworthiness of {self.trustworthiness_:.3f}"

    def findings(self) -> list[str]:
        fitted, points = len(self.embedding_), len(self.point_rows_)
        merged, remote = getattr(self, "n_merged_", 0), getattr(self, "n_remote_", 0)
        distinct = points + merged + remote
        rows = f"all {fitted:,} rows"
        if fitted < self.n_samples_:
            rows = f"a sample of {fitted:,} of the {self.n_samples_:,} rows"
        rows += f" ({distinct:,} distinct)" * (distinct < fitted)
        search = "exact neighbours"
        if hasattr(self, "recall_"):
            search = f"approximate neighbours (recall {self.recall_:.1%})"
        findings = [
            f"{counted(self.embedding_.shape[1], 'component')} with trustworthiness "
            f"{self.trustworthiness_:.3f}, on {counted(min(points + remote, _JUDGED_ROWS), 'row')}",
            f"fitted on {rows}, with {search}",
        ]
        if merged:
            findings.append(f"{counted(merged, 'row')} in tight clumps, placed after the fit")
        if remote:
            findings.append(f"{counted(remote, 'remote row')}, placed after the fit")
        return findings

    def notices(self) -> list[str]:
        notices, sizes = [], self.piece_sizes_
        if len(sizes) > 1:
            listed = first_few(sizes, "{:,}")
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


def _entries(data: Dataset) -> float | None:
    """Those of a typical point drawn from this data, if the points will be sparse."""
    return data.shape[1] * (data.density or 0) if suits_sparse_points(data) else None


def _search_size(data: Dataset, rows: int, entries: float | None) -> tuple[int, int]:
    """The width of dense points that would cost a search as much, and the bytes besides."""
    if entries is None:
        return data.shape[1], approximation_bytes(rows, data.shape[1])
    columns = _SPARSE_COLUMN_BYTES * data.shape[1] * capacity().threads
    return round(_CELLS_PER_ENTRY * entries) + 1, columns
