"""Uniform manifold approximation and projection (McInnes, Healy and Melville, 2018)."""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.manifold.embedding import Embedding, EmbeddingChoices
from dimpipe.manifold.extension import Formula
from dimpipe.manifold.graph import NeighborGraph
from dimpipe.manifold.umap.fuzzy import by_row, fuzzy_graph, memberships
from dimpipe.manifold.umap.layout import epoch_count, lay_out, round_count, similarity_for
from dimpipe.manifold.umap.start import spectral_start, start_bytes
from dimpipe.neighbors import Neighbors, kneighbors
from dimpipe.params import Count, doc
from dimpipe.units import first_few

# For each edge: its row and distance, its weight both ways, and their union before it is trimmed.
_EDGE_BYTES = 16 + 16 + 16 + 12


class UMAP(Embedding):
    """Draws clusters and neighbourhoods: neighbours attract, and all other rows repel.

    One pass draws the rows. Memory grows as fitted rows x (columns + n_neighbors). A seed gives
    the same picture on any number of threads.
    """

    name = "umap"
    factorizes = False
    can_collapse = False
    merges_clumps = False
    placing_reach = 0.5  # the neighbours that this misses are the last, which pull little
    dimensions = Embedding.dimensions | {
        "neighbors": ("fitted_row", "neighbor"),
        "distances": ("fitted_row", "neighbor"),
    }

    n_neighbors: Annotated[
        Count, Field(ge=2), doc("The rows in a neighbourhood, counting the row itself.")
    ] = 15
    max_rows: Annotated[
        Count, doc("With more rows, it fits on a sample of this many and then places them all.")
    ] = 1_000_000
    min_dist: Annotated[
        float, Field(ge=0, le=1), doc("How closely neighbours may be packed in the embedding.")
    ] = 0.1

    def _n_edges(self) -> int:
        return self.checked().n_neighbors - 1

    def _method(self, rows: int) -> str:
        return f"{epoch_count(rows)} epochs of layout from a spectral start"

    def _formula_bytes(self, rows: int) -> int:
        return 12 * rows * min(self._n_edges(), rows)

    def _working_bytes(self, rows: int) -> int:
        edges, components = min(self._n_edges(), rows), self.checked().n_components
        layout = rows * (32 * round_count(edges) + 40 * components)
        graph = max(_EDGE_BYTES * rows * edges, 32 * rows * edges + layout)
        return graph + start_bytes(rows, components)

    def _peak_bytes(self, points: int, search: int, working: int) -> int:
        # The index is gone before the layout starts, and the points are copied only between them.
        return points + max(search, NUMBA_BYTES + working)

    def _embed(
        self, points: Matrix, neighbors: Neighbors, stiffness: float, choices: EmbeddingChoices
    ) -> Array:
        from dimpipe.manifold.umap.loops import flood

        parameters = self.checked()
        graph = fuzzy_graph(neighbors.rows, _in_metric(neighbors.distances, parameters.metric))
        pieces = flood(graph.indptr, graph.indices, np.empty(0, np.intp))
        self.piece_sizes_ = np.sort(np.bincount(pieces))[::-1]
        similarity = similarity_for(parameters.min_dist)
        self.a_, self.b_ = similarity.a, similarity.b
        start = spectral_start(points, graph, parameters.n_components)
        rounds = round_count(neighbors.rows.shape[1])
        return lay_out(graph, start, similarity, rounds, parameters.random_state or 0)

    def _embed_sample(self, graph: NeighborGraph, embedding: Array, source_rows: Array) -> None:
        super()._embed_sample(graph, embedding, source_rows)
        if len(source_rows) == self.n_samples_:
            self._keep_neighbors(graph)

    def _keep_neighbors(self, graph: NeighborGraph) -> None:
        """Learn every row's neighbours among the points. A repeat's first is the row it repeats."""
        size, count = len(graph.originals), graph.neighbors.rows.shape[1]
        rows, distances = np.empty((size, count), np.int32), np.empty((size, count))
        positions = graph.positions.astype(np.int32)
        rows[positions] = positions[graph.neighbors.rows]
        distances[positions] = graph.neighbors.distances
        for part in graph.remote:
            found = kneighbors(self._index(), count, part.rows)
            rows[part.positions], distances[part.positions] = positions[found.rows], found.distances
        repeats = np.flatnonzero(graph.originals != np.arange(size))
        originals = graph.originals[repeats]
        rows[repeats, 1:], distances[repeats, 1:] = rows[originals, :-1], distances[originals, :-1]
        rows[repeats, 0], distances[repeats, 0] = originals, 0
        self.neighbors_, self.distances_ = rows, _in_metric(distances, self.checked().metric)

    def neighbor_graph(self) -> tuple[Matrix, Matrix] | None:
        """Rows x rows: the distances to neighbours, and the symmetric weights of the edges.

        None if it was fitted on a sample.
        """
        self.require_fitted()
        if not hasattr(self, "neighbors_"):
            return None
        distances = by_row(self.neighbors_, self.distances_).sorted_indices()
        return distances, fuzzy_graph(self.neighbors_, self.distances_).sorted_indices()

    def _formula(self) -> Formula:
        embedding = self.embedding_[self.point_rows_]
        return partial(_among_neighbors, embedding, self.a_, self.checked().metric)

    def _piece_notice(self) -> str:
        sizes = self.piece_sizes_
        return (
            f"the neighbours fall into {len(sizes):,} pieces (of {first_few(sizes, '{:,}')} rows). "
            "Distances between pieces mean little; a larger n_neighbors may connect them."
        )


def _in_metric(distances: Array, metric: str) -> Array:
    """Distances between points, as the metric has them: 1 - cosine is half a chord's square."""
    return np.square(distances) / 2 if metric == "cosine" else distances


def _among_neighbors(
    embedding: Array, a: float, metric: str, rows: Matrix, points: Matrix, neighbors: Neighbors
) -> Array:
    from dimpipe.manifold.umap.loops import place

    weights = memberships(_in_metric(neighbors.distances, metric))
    return place(embedding, neighbors.rows, weights, a)
