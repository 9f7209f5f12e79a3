"""The graph of distinct rows and their nearest neighbours, joined into one piece."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import pairwise, starmap

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import connected_components, dijkstra

from dimpipe.arrays.core import FLOAT64, Array, Matrix
from dimpipe.arrays.points import squared_lengths
from dimpipe.neighbors.exact import Neighbours
from dimpipe.neighbors.search import build_index, kneighbors

COINCIDENT = 1e-4
"""A row this much nearer to a point than a last neighbour is may be taken for that point."""

# What float32 arithmetic in an earlier step may do to a row, as a share of its length.
_ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Joining:
    lengths: Matrix
    """The links that make one piece, as a symmetric matrix."""
    piece_sizes: Array
    """Before them, from the largest down."""

    @property
    def links(self) -> Matrix:
        return (self.lengths > 0).astype(float)

    @property
    def springs(self) -> Matrix:
        """The links' Laplacian."""
        return diags_array(self.links.sum(axis=1)) - self.links


def repeats(rows: Matrix) -> Array:
    """For each row, the position of the first that equals it."""
    first: dict[bytes, int] = {}
    digests = (sha256(row).digest() for row in _row_bytes(rows))
    return np.array([first.setdefault(digest, at) for at, digest in enumerate(digests)])


def _row_bytes(rows: Matrix) -> Iterator[bytes]:
    if isinstance(rows, np.ndarray):
        # Adding zero makes -0.0 and 0.0 the same bytes.
        return ((row + 0).tobytes() for row in rows)
    rows = rows.sorted_indices()
    rows.eliminate_zeros()
    spans = starmap(slice, pairwise(rows.indptr))
    return (rows.indices[span].tobytes() + rows.data[span].tobytes() for span in spans)


def near_repeats(points: Matrix, neighbours: Neighbours) -> Array:
    """As `repeats`, for rows that differ only by rounding, and by nothing beside a typical edge."""
    lengths = np.sqrt(squared_lengths(points, FLOAT64))[:, None]
    limits = np.minimum(_ROUNDING * lengths, COINCIDENT * np.median(neighbours.distances[:, -1]))
    edges = edge_matrix(neighbours.rows, neighbours.distances <= limits)
    edges.eliminate_zeros()
    groups = connected_components(edges, directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]


def edge_matrix(rows: Array, values: Array | float = 1.0) -> Matrix:
    """A square matrix with a value from each row to each of its listed rows."""
    height, count = rows.shape
    data = np.broadcast_to(values, rows.shape).flatten()
    starts = np.arange(0, rows.size + 1, count)
    return csr_array((data, rows.flatten(), starts), shape=(height, height))


def join_pieces(points: Matrix, edges: Matrix, links: int) -> Joining:
    """Borůvka's rule: each piece but the largest takes its shortest links out, until one is left.

    If the edges have directions, a piece is a set of rows that no edge leaves, with the rows that
    lead to it.
    """
    lengths = csr_array(edges.shape)
    labels, closed = _pieces(edges)
    sizes = np.sort(np.bincount(labels))[::-1]
    while labels.any():
        starts = np.flatnonzero(closed & (labels > 0))
        ends, distances = _nearest_elsewhere(points, labels, starts)
        order = np.lexsort((distances, labels[starts]))
        pieces = labels[starts[order]]
        chosen = order[np.arange(len(order)) - np.searchsorted(pieces, pieces) < links]
        # Rows can be distinct and yet so near that their squared distance underflows.
        positive = np.maximum(distances[chosen], np.finfo(float).tiny)
        new = csr_array((positive, (starts[chosen], ends[chosen])), shape=edges.shape)
        lengths = lengths.maximum(new).maximum(new.T)
        labels, closed = _pieces(edges + lengths)
    return Joining(lengths, sizes)


def _pieces(edges: Matrix) -> tuple[Array, Array]:
    """Each row's piece, numbered from the largest, and whether it is in that piece's closed set."""
    _, strong = connected_components(edges, connection="strong")
    starts, ends = (strong[side] for side in edges.nonzero())
    closed = ~np.isin(strong, starts[starts != ends])
    if not closed.all():
        options = {"unweighted": True, "min_only": True, "return_predecessors": True}
        strong = strong[dijkstra(edges.T, indices=np.flatnonzero(closed), **options)[2]]
    by_size = np.argsort(-np.bincount(strong), kind="stable")
    return np.argsort(by_size)[strong], closed


def _nearest_elsewhere(points: Matrix, labels: Array, starts: Array) -> tuple[Array, Array]:
    """For each of some rows outside piece 0, the nearest row of another piece."""
    ends, distances = np.zeros(len(starts), np.intp), np.full(len(starts), np.inf)
    # Any two pieces differ in some bit of their numbers, so few searches cover all pairs.
    sides = [labels == 0]
    for bit in range(int(labels.max() - 1).bit_length()):
        sides += [(labels > 0) & ((labels - 1) >> bit & 1 == value) for value in (0, 1)]
    for side in sides:
        targets, asking = np.flatnonzero(side), np.flatnonzero(~side[starts])
        index = build_index(points[targets])
        found = kneighbors(index, 1, points[starts[asking]], label="joining")
        nearer = found.distances[:, 0] < distances[asking]
        ends[asking[nearer]] = targets[found.rows[nearer, 0]]
        distances[asking[nearer]] = found.distances[nearer, 0]
    return ends, distances
