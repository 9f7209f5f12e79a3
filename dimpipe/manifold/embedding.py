"""What the manifold steps share: fitting on a sample's graph, and embedding any row from it."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix
from dimpipe.arrays.points import squared_lengths
from dimpipe.base.step import Step, StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.engine.access import access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import over_budget, spare_bytes
from dimpipe.engine.rows import stays_sparse
from dimpipe.engine.session import current
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.linalg.eigen import canonical_signs
from dimpipe.manifold.collapse import COLLAPSED, NARROW, isolated_rows, narrow_axes, remote_rows
from dimpipe.manifold.connectivity import Bridges, connect_graph
from dimpipe.manifold.extension import BATCH_ROWS, Extension, Formula, as_points
from dimpipe.manifold.graph import NeighborGraph
from dimpipe.manifold.trustworthiness import trustworthiness
from dimpipe.neighbors import (
    Index,
    Neighbors,
    Partition,
    approximate_index_bytes,
    build_index,
    restore_index,
    search_bytes,
    self_search_bytes,
)
from dimpipe.params import Count, Seed, doc
from dimpipe.stats.landmarks import point_dtype, row_bytes, sample_rows, suits_sparse_points
from dimpipe.stats.sampling import draw_rows, gathering_footprint
from dimpipe.units import counted, first_few

_SCORED_ROWS = 2000
_POOR_TRUSTWORTHINESS = 0.7
# The stiffness of each attempt at a fit. The second differs only by leaving out remote rows.
_STIFFNESSES = (0, 0, 0.01, 0.1, 1, 1)
# The factors of a surface's graph have about this many entries for each edge.
_SURFACE_FILL = 25
# For each entry of the factors: its value and index, and room for SuperLU to grow.
_ENTRY_BYTES = 20
# An entry of a sparse point, with its copies in a search, takes as much as this many dense cells.
_CELLS_PER_ENTRY = 6
# For each column of sparse points, in each thread: the origin, and two arrays of indices.
_SPARSE_COLUMN_BYTES = 40


@dataclass(frozen=True)
class EmbeddingChoices:
    """What planning decided for a manifold step."""

    n_rows: int
    """The size of the sample."""
    sparse: bool
    """Whether the sample stays CSR."""
    other_bytes: int
    """All that the process holds during the fit, except for a sparse factorization."""

    def check_factors(self, entries: int) -> None:
        """Raise `BudgetError` unless a factorization with so many entries fits."""
        needed = self.other_bytes + _ENTRY_BYTES * entries
        if needed > current().memory:
            work = "Factorizing the graph of these rows, which spread in many dimensions,"
            raise over_budget(work, needed, "lower max_rows")


class Embedding(Step):
    factorizes: ClassVar[bool] = True
    """Whether it may factorize a sparse matrix of the graph."""
    sensitive_to_outliers: ClassVar[bool] = False
    """Whether a row far from all others distorts the rest, even if it takes over no axis."""
    can_collapse: ClassVar[bool] = True
    """Whether a few rows can take over an axis, so that a fit must be checked."""
    merges_clumps: ClassVar[bool] = True
    """Whether many small, tight clusters are taken for repeated measurements on a surface."""
    placing_reach: ClassVar[float] = 1.0
    """The share of an approximate search's reach that suffices to place a row."""
    dimensions = {
        "embedding": ("fitted_row", "component"),
        "points": ("point", "feature"),
        "point_rows": ("point",),
        "point_clusters": ("point",),
        "cluster_centers": ("cluster", "feature"),
        "piece_sizes": ("piece",),
        "eigenvalues": ("component",),
    }

    n_components: Annotated[Count, doc("The dimensions of the embedding.")] = 2
    n_neighbors: Annotated[Count, doc("How many nearest rows each row is linked to.")] = 12
    max_rows: Annotated[
        Count, doc("With more rows, it fits on a sample of this many and then places them all.")
    ] = 20_000
    random_state: Seed = None
    metric: Annotated[
        Literal["euclidean", "cosine"], doc("With cosine, only the direction of a row counts.")
    ] = "euclidean"

    def _embed(
        self, points: Matrix, neighbors: Neighbors, stiffness: float, choices: EmbeddingChoices
    ) -> Array:
        """Embed distinct rows, with canonical signs, and learn what `_formula` needs.

        `stiffness`, from 0 to 1, holds neighbours together in a method that lets them part.
        """
        raise NotImplementedError

    def _connect(self, points: Matrix, edges: Matrix, n_bridges: int) -> Bridges:
        """The edges that connect the graph. Learns the sizes of its connected components."""
        bridges = connect_graph(points, edges, n_bridges)
        self.piece_sizes_ = bridges.sizes
        return bridges

    def _formula(self) -> Formula:
        raise NotImplementedError

    def _method(self, rows: int) -> str:
        raise NotImplementedError

    def _working_bytes(self, rows: int) -> int:
        """The memory of `_embed`, besides any sparse factors."""
        raise NotImplementedError

    def _formula_bytes(self, rows: int) -> int:
        return 0

    def _n_edges(self) -> int:
        """How many other rows each fitted row is linked to."""
        return self.checked().n_neighbors

    def plan(self, data: Dataset) -> StepPlan:
        parameters = self.checked()
        require_rows(data, self.name, parameters.n_components + 2)
        rows = min(data.shape[0], parameters.max_rows)
        if rows < parameters.n_components + 2:
            raise JobError(f"{self.name}: {rows} rows are too few to fit on. Raise max_rows.")
        gathering = gathering_footprint(data, rows, point_dtype(data))
        fitting = self._fitting_bytes(data, rows)
        entry_bytes = _ENTRY_BYTES if self.factorizes else 0
        least = fitting + entry_bytes * rows * min(_SURFACE_FILL * self._n_edges(), rows)
        try:
            reading = access(data, replace(gathering, finish=max(least - gathering.held, 0)))
        except BudgetError as refusal:
            work = f"{data.name}: {self.name} on {counted(rows, 'row')} x {data.shape[1]:,}"
            remedy = 'lower max_rows, or put "pca" or "svd" first'
            raise over_budget(work, refusal.needed, remedy) from None
        # How large the factors are is known only from the graph: they may take what is left.
        peak = min(reading.peak + entry_bytes * rows**2, current().memory)
        among = "every row" if rows == data.shape[0] else f"a sample of {rows:,} rows"
        sparse = suits_sparse_points(data)
        model = rows * (row_bytes(data, sparse) * point_dtype(data).itemsize // 8)
        return StepPlan(
            f"{self._method(rows)}, on {among}",
            1,
            replace(reading, peak=peak),
            output=data.mapped(self._row_map(data, rows, _entries(data))),
            model_bytes=model + 16 * rows * parameters.n_components + self._formula_bytes(rows),
            choices=EmbeddingChoices(rows, sparse, current().memory - spare_bytes(data) + fitting),
        )

    def _fitting_bytes(self, data: Dataset, rows: int) -> int:
        width, besides = _search_size(data, rows, _entries(data))
        points = rows * width * point_dtype(data).itemsize
        search = besides + self_search_bytes(rows, width, min(self._n_edges(), rows))
        working = max(self._working_bytes(rows), 12 * min(rows, _SCORED_ROWS) * width)
        return self._peak_bytes(points, search, working)

    def _peak_bytes(self, points: int, search: int, working: int) -> int:
        # The points, and a copy of them while repeats are dropped or the graph is connected.
        return 2 * points + search + working

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        parameters = self.checked()
        seed = parameters.random_state or 0
        positions = draw_rows(data.shape[0], plan.choices.n_rows, seed)
        rows = sample_rows(data, positions, plan.choices.sparse, "drawing rows")
        rows = as_points(rows, parameters.metric)
        graph = NeighborGraph(rows, self._n_edges(), self.merges_clumps)
        del rows  # the graph may replace them with fewer
        self.n_samples_ = data.shape[0]
        self._merge_rows(data, graph)
        embedding = self._embed_without_collapse(data, graph, plan.choices)
        if (partition := graph.partition) is not None:
            self.cluster_centers_, self.point_clusters_ = partition.centers, partition.clusters
            self.recall_, self.search_reach_ = graph.recall, partition.reach
        self._embed_sample(graph, embedding, positions)
        scored = graph.sample(_SCORED_ROWS, seed)
        self.trustworthiness_ = trustworthiness(scored.rows, self.embedding_[scored.positions])
        if len(positions) < data.shape[0]:
            return None
        names = self._numbered(parameters.n_components)
        return data.with_values(self.embedding_.astype(data.float_dtype), names)

    def _merge_rows(self, data: Dataset, graph: NeighborGraph) -> None:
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
        if self.checked().metric == "cosine":
            # A row of zeros has no direction, yet would be nearer to most rows than any other is.
            empty = squared_lengths(graph.points) == 0
            if empty.any() and len(empty) > components + 2:
                graph.leave_out(empty)

    def _embed_without_collapse(
        self, data: Dataset, graph: NeighborGraph, choices: EmbeddingChoices
    ) -> Array:
        """Embed the graph. While a few rows take over an axis, retry without them, more stiffly."""
        if self.sensitive_to_outliers and (isolated := isolated_rows(graph.neighbors)).any():
            graph.leave_out(isolated)
        for tries, stiffness in enumerate(_STIFFNESSES, 1):
            embedding = self._embed(graph.points, graph.neighbors, stiffness, choices)
            narrow = narrow_axes(embedding, graph.neighbors, NARROW) if self.can_collapse else []
            if not narrow or tries == len(_STIFFNESSES):
                break
            remote = remote_rows(embedding[:, narrow], graph.neighbors)
            if np.count_nonzero(~remote) < self.checked().n_components + 2:
                break
            if remote.any():
                graph.leave_out(remote)
        self.n_remote_ = sum(len(part.positions) for part in graph.remote)
        if narrow and (collapsed := narrow_axes(embedding, graph.neighbors, COLLAPSED)):
            raise DataError(
                f"{data.name}: {self.name} collapsed: a few rows take up component {collapsed[0]}, "
                f"and the rest lie in a heap. {self._collapse_remedy()}"
            )
        return embedding

    def _collapse_remedy(self) -> str:
        return 'Raise n_neighbors, or shorten the columns\' tails with a step such as "log1p".'

    def _embed_sample(self, graph: NeighborGraph, embedding: Array, source_rows: Array) -> None:
        """Set `embedding_` for the whole sample. Rows outside the graph are treated as new."""
        self.points_, self.point_rows_ = graph.points, graph.positions
        self.embedding_ = np.empty((len(source_rows), embedding.shape[1]))
        self.embedding_[graph.positions] = embedding
        if left_out := graph.merged + graph.remote:
            extension = self._extension(FLOAT64)
            for part in left_out:
                numbers = source_rows[part.positions]
                self.embedding_[part.positions] = extension.embed(part.rows, numbers)
        self.embedding_ = self.embedding_[graph.originals]

    def _extension(self, dtype: DType) -> Extension:
        embedding = self.embedding_[self.point_rows_]
        count = min(self._n_edges(), len(embedding) - 1)
        index, metric = self._index(self.placing_reach), self.checked().metric
        return Extension(index, count, embedding, self._formula(), dtype, metric)

    def _index(self, share: float = 1.0) -> Index:
        """The index that the fit used, with this share of its reach."""
        if not hasattr(self, "search_reach_"):
            return build_index(self.points_)
        reach = share * self.search_reach_
        partition = Partition(self.cluster_centers_, self.point_clusters_, reach)
        return restore_index(self.points_, partition)

    def _transform(self, data: Dataset) -> Dataset:
        points, size = self.points_, len(self.point_rows_)
        entries = None if isinstance(points, np.ndarray) else points.nnz / size
        extension = self._extension(data.float_dtype)
        row_map = replace(self._row_map(data, size, entries), function=extension)
        return data.mapped(row_map, self._numbered(row_map.width))

    def _row_map(self, data: Dataset, rows: int, entries: float | None) -> RowMap:
        """What embedding rows costs. `entries` are those of a point, if points are sparse."""
        count, components = self._n_edges(), self.checked().n_components
        width, besides = _search_size(data, rows, entries)
        held = search_bytes(rows, width, count * (count + components), BATCH_ROWS)
        copies = 3 if self.checked().metric == "cosine" else 2
        return replace(
            data.meta(components).stages[-1].row_map,
            row_bytes=copies * row_bytes(data, entries is not None and stays_sparse(data)),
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
        if distinct < fitted:
            rows += f" ({distinct:,} distinct)"
        search = "exact neighbours"
        if hasattr(self, "recall_"):
            search = f"approximate neighbours (recall {self.recall_:.1%})"
        findings = [
            f"{counted(self.embedding_.shape[1], 'component')} with trustworthiness "
            f"{self.trustworthiness_:.3f}, on {counted(min(points + remote, _SCORED_ROWS), 'row')}",
            f"fitted on {rows}, with {search}",
        ]
        if merged:
            findings.append(f"{counted(merged, 'row')} in tight clumps, placed after the fit")
        if remote:
            findings.append(f"{counted(remote, 'remote row')}, placed after the fit")
        return findings

    def _piece_notice(self) -> str:
        sizes = self.piece_sizes_
        return (
            f"the neighbours fall into {len(sizes):,} pieces (of {first_few(sizes, '{:,}')} rows), "
            "which were joined by their shortest links. Distances between pieces mean little; a "
            "larger n_neighbors may connect them."
        )

    def notices(self) -> list[str]:
        notices = [self._piece_notice()] if len(self.piece_sizes_) > 1 else []
        if self.trustworthiness_ < _POOR_TRUSTWORTHINESS:
            notices.append(
                f"trustworthiness is only {self.trustworthiness_:.2f}: rows that lie together in "
                "the embedding often did not before. Raise n_components, or change n_neighbors."
            )
        return notices


def with_canonical_signs(embedding: Array) -> Array:
    return embedding * canonical_signs(embedding.T)


def _entries(data: Dataset) -> float | None:
    """The stored entries of a typical point drawn from this data; None if points are dense."""
    return data.shape[1] * (data.density or 0) if suits_sparse_points(data) else None


def _search_size(data: Dataset, rows: int, entries: float | None) -> tuple[int, int]:
    """The width of dense points that would cost a search as much, and the bytes besides."""
    if entries is None:
        return data.shape[1], approximate_index_bytes(rows, data.shape[1])
    columns = _SPARSE_COLUMN_BYTES * data.shape[1] * capacity().threads
    return round(_CELLS_PER_ENTRY * entries) + 1, columns
