"""The layout: stochastic descent on the cross entropy between the graph and the picture.

The paper moves one point at a time, so that threads would race. Here an epoch moves every point
from the last epoch's positions, by Adam (Kingma and Ba, 2015), and each random number is a
function of the seed, the epoch and the point.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.session import current

# Up to this many points get the first number of epochs, and more get the second.
_FEW_POINTS, _EPOCHS = 10_000, (500, 200)
# A thread is worth waking in each epoch for this many tiles of points.
_TILES_PER_THREAD = 16
# Steps shrink as this power of the epochs that remain, which leaves more of them for detail.
_COOLING = 1.5
_FEWEST_ROUNDS, _MOST_ROUNDS = 8, 32


@dataclass(frozen=True)
class Similarity:
    """Points at a distance d in the picture are as similar as 1 / (1 + a d^2b)."""

    a: float
    b: float


@cache
def similarity_for(min_dist: float) -> Similarity:
    """The nearest curve, by least squares, to one that is 1 up to `min_dist` and then decays."""
    distances = np.linspace(0, 3, 300)[1:]
    wanted, logs = np.exp(np.minimum(min_dist - distances, 0)), np.log(distances)
    # Gauss-Newton steps on log(a) and b, in which the curve is a logistic one.
    terms, solution = np.column_stack([np.ones(len(logs)), 2 * logs]), np.array([0.0, 1.0])
    for _ in range(50):
        curve = 1 / (1 + np.exp(terms @ solution))
        solution += np.linalg.lstsq(terms * (curve * (curve - 1))[:, None], wanted - curve)[0]
    return Similarity(round(float(np.exp(solution[0])), 6), round(float(solution[1]), 6))


def epoch_count(size: int) -> int:
    return _EPOCHS[size > _FEW_POINTS]


def round_count(n_edges: int) -> int:
    """After so many epochs, a point's draws of its neighbours come round again."""
    return min(max(n_edges // 2, _FEWEST_ROUNDS), _MOST_ROUNDS)


def lay_out(graph: Matrix, start: Array, similarity: Similarity, rounds: int, seed: int) -> Array:
    """Points x axes, about the origin. It runs on this process's threads, even with a cluster."""
    from dimpipe.manifold.umap.loops import TILE, draw_edges, move_points

    size, width = start.shape
    edge_key, push_key = np.random.default_rng(seed).integers(2**63, size=2)
    drawn = draw_edges(graph.indptr, graph.indices, graph.data, rounds, edge_key)
    old = np.ascontiguousarray(start.T, np.float32)
    new, moments = np.empty_like(old), np.zeros((width + 1, size), np.float32)
    curve = np.float32(similarity.a), np.float32(similarity.b)
    tiles, epochs = -(-size // TILE), epoch_count(size)
    threads = max(min(current().threads, tiles // _TILES_PER_THREAD), 1)
    edges = [min(tiles * part // threads * TILE, size) for part in range(threads + 1)]
    # Compile first, or the time left would be estimated from that.
    move_points(old, new, moments, drawn[0], *curve, 1.0, 0, push_key, 0, 0)
    with (
        ThreadPoolExecutor(threads, thread_name_prefix="dimpipe") as pool,
        current().progress.track("layout", epochs, 0) as advance,
    ):
        for epoch in range(epochs):
            state = old, new, moments, drawn[epoch % rounds]
            rate = (1 - epoch / epochs) ** _COOLING
            move = partial(move_points, *state, *curve, rate, epoch, push_key)
            others = pool.map(move, edges[1:-1], edges[2:])
            move(0, edges[1])
            list(others)
            old, new = new, old
            advance()
    return old.T - old.mean(axis=1, dtype=float)
