"""Joins the connected components of a neighbour graph, which messages call its pieces."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import connected_components, dijkstra

from dimpipe.arrays.core import Array, Matrix
from dimpipe.neighbors import build_index, kneighbors


@dataclass(frozen=True, eq=False)
class Bridges:
    """The edges that must be added to a graph to connect it."""

    lengths: Matrix
    """Their lengths, as a symmetric matrix."""
    sizes: Array
    """The sizes of the connected components without them, from the largest down."""

    @property
    def adjacency(self) -> Matrix:
        return (self.lengths > 0).astype(float)

    @property
    def laplacian(self) -> Matrix:
        """The graph Laplacian of these edges alone."""
        return diags_array(self.adjacency.sum(axis=1)) - self.adjacency


def edge_matrix(rows: Array, values: Array | float = 1.0) -> Matrix:
    """A square matrix with a value from each row to each of its listed rows."""
    height, count = rows.shape
    data = np.broadcast_to(values, rows.shape).flatten()
    starts = np.arange(0, rows.size + 1, count)
    return csr_array((data, rows.flatten(), starts), shape=(height, height))


def connect_graph(points: Matrix, edges: Matrix, n_bridges: int) -> Bridges:
    """Borůvka's method: each connected component but the largest adds its `n_bridges` shortest
    edges to the others, until the graph is connected.

    In a directed graph, a connected component here is a closed set of rows (strongly connected,
    with no edge out), together with the rows that lead to it.
    """
    lengths = csr_array(edges.shape)
    labels, closed = _connected_components(edges)
    sizes = np.sort(np.bincount(labels))[::-1]
    while labels.any():
        starts = np.flatnonzero(closed & (labels > 0))
        ends, distances = _nearest_outside(points, labels, starts)
        order = np.lexsort((distances, labels[starts]))
        sorted_labels = labels[starts[order]]
        chosen = order[
            np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels) < n_bridges
        ]
        # Rows can be distinct and yet so near that their squared distance underflows.
        positive = np.maximum(distances[chosen], np.finfo(float).tiny)
        new = csr_array((positive, (starts[chosen], ends[chosen])), shape=edges.shape)
        lengths = lengths.maximum(new).maximum(new.T)
        labels, closed = _connected_components(edges + lengths)
    return Bridges(lengths, sizes)


def _connected_components(edges: Matrix) -> tuple[Array, Array]:
    """Each row's connected component, 0 being the largest, and whether it is in a closed set."""
    _, strong = connected_components(edges, connection="strong")
    starts, ends = (strong[side] for side in edges.nonzero())
    closed = ~np.isin(strong, starts[starts != ends])
    if not closed.all():
        options = {"unweighted": True, "min_only": True, "return_predecessors": True}
        strong = strong[dijkstra(edges.T, indices=np.flatnonzero(closed), **options)[2]]
    by_size = np.argsort(-np.bincount(strong), kind="stable")
    return np.argsort(by_size)[strong], closed


def _nearest_outside(points: Matrix, labels: Array, starts: Array) -> tuple[Array, Array]:
    """For each row in `starts`, none labelled 0: the nearest row of another label, and how far."""
    ends, distances = np.zeros(len(starts), np.intp), np.full(len(starts), np.inf)
    # Any two labels differ in some bit, so few searches cover all pairs.
    sides = [labels == 0]
    for bit in range(int(labels.max() - 1).bit_length()):
        sides += [(labels > 0) & ((labels - 1) >> bit & 1 == value) for value in (0, 1)]
    for side in sides:
        targets, queries = np.flatnonzero(side), np.flatnonzero(~side[starts])
        index = build_index(points[targets])
        found = kneighbors(index, 1, points[starts[queries]], label="joining")
        nearer = found.distances[:, 0] < distances[queries]
        ends[queries[nearer]] = targets[found.rows[nearer, 0]]
        distances[queries[nearer]] = found.distances[nearer, 0]
    return ends, distances
