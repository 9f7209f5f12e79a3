"""The spectral start: Laplacian eigenmaps of a coarser graph, smoothed on the whole one."""

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array, triu

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.executor import blas_threads
from dimpipe.manifold.connectivity import connect_graph
from dimpipe.manifold.embedding import with_canonical_signs
from dimpipe.neighbors import build_index, kneighbors
from dimpipe.stats.sampling import draw_rows

# The layout soon forgets any finer detail than this many groups of points hold.
_GROUPS = 800
_BRIDGES, _SMOOTHINGS = 8, 6
_SIDE = 10.0


def spectral_start(points: Matrix, graph: Matrix, count: int) -> Array:
    """Points x `count` coordinates, from 0 to 10."""
    size = graph.shape[0]
    seeds = draw_rows(size, _group_count(size, count), 0)
    groups = _groups(points, graph, seeds)
    starts = np.arange(size + 1, dtype=groups.dtype)
    members = csr_array((np.ones(size, graph.dtype), groups, starts), shape=(size, len(seeds)))
    coarse = (csr_array(members.T) @ graph @ members).astype(float)
    coarse = csr_array(triu(coarse, 1) + triu(coarse, 1).T)
    weights = (coarse + connect_graph(points[seeds], coarse, _BRIDGES).adjacency).toarray()
    roots = np.sqrt(weights.sum(axis=1))
    laplacian = np.eye(len(roots)) - weights / np.outer(roots, roots)
    with blas_threads(1):  # more would round differently
        _, vectors = scipy.linalg.eigh(laplacian, subset_by_index=(1, count))
    start = with_canonical_signs(vectors / roots[:, None])[groups].astype(graph.dtype)
    if len(seeds) < size:
        degrees = graph.sum(axis=1)[:, None]
        for _ in range(_SMOOTHINGS):
            start = graph @ start / degrees
    return _SIDE * np.column_stack([_spread_out(axis) for axis in start.T])


def start_bytes(size: int, count: int) -> int:
    groups = _group_count(size, count)
    return 60 * groups**2 + size * (60 + 24 * count)


def _group_count(size: int, count: int) -> int:
    return min(size, max(_GROUPS, 2 * count))


def _groups(points: Matrix, graph: Matrix, seeds: Array) -> Array:
    """Each point's nearest seed along the graph. A piece with none joins one that is near it."""
    from dimpipe.manifold.umap.loops import flood

    groups = flood(graph.indptr, graph.indices, seeds)
    if groups.max() < len(seeds):
        return groups
    firsts = np.unique(groups, return_index=True)[1][len(seeds) :]
    nearest = kneighbors(build_index(points[seeds]), 1, points[firsts], label="joining").rows
    return np.append(np.arange(len(seeds)), nearest).astype(groups.dtype)[groups]


def _spread_out(axis: Array) -> Array:
    """From 0 to 1, half by value and half by rank, so that a few far points leave room for all."""
    ranks = np.empty(len(axis))
    ranks[np.argsort(axis, kind="stable")] = np.linspace(0, 1, len(axis))
    return (ranks + (axis - axis.min()) / (np.ptp(axis) or 1)) / 2
