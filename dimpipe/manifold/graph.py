"""The neighbour graph of a sample, without its repeated rows and clumps.

A clump is repeated measurements of one thing, which would fill each other's neighbourhoods.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from dimpipe.arrays.core import FLOAT64, Array, Matrix
from dimpipe.arrays.points import squared_lengths
from dimpipe.neighbors import ApproximateIndex, Index, Neighbors, Partition, build_index, kneighbors
from dimpipe.stats.sampling import draw_rows

COINCIDENT = 1e-4
"""Two rows count as one point if their distance is under this share of a last neighbour's."""

# What float32 arithmetic in an earlier step may do to a row, as a share of its length.
_ROUNDING = 1e-5
_BAND_CELLS = 2**16
# Fewer groups than this are clusters, not clumps: too few to make a surface.
_MIN_CLUMPS = 50
# A clump has at most this many rows, and the next row is at least twice as far as its own are.
_LARGEST, _LEAST_GAP = 64, 2
# Clumps are sought around this many random rows, and this many with the nearest neighbours.
_DRAWN, _CROWDED = 256, 32
# A gap is the ratio of the distances to neighbours j + 1 and j. Chance makes the most gaps along a
# curve, where a share ratio**-j of rows have one. Gaps this wide are "common" if their share of the
# rows exceeds that by this margin.
_WIDE_GAP, _MARGIN = 2.5, 0.15
# The evidence for a gap is j log(ratio), which by chance is exponential with mean 1 / dimension.
# Along a curve, one row in 100 reaches the first of these thresholds.
_LIKELY, _CERTAIN = 7, 16
# If clumps are common, one is this many times narrower than a typical row's `_LARGEST` nearest; if
# rare, than its neighbourhood. A small cluster far from the rest has a gap too, but is wider.
_NARROWER_IF_COMMON, _NARROWER_IF_RARE = 2.5, 4


@dataclass(frozen=True, eq=False)
class SampleRows:
    """Some rows of the sample, and their positions in it."""

    rows: Matrix
    positions: Array


class NeighborGraph:
    """The points to fit, with their neighbours. It starts as the whole sample, and shrinks.

    Rows that are removed are kept in `merged` and `remote`, to be embedded after the fit.
    """

    def __init__(self, rows: Matrix, n_neighbors: int, seeks_clumps: bool = True) -> None:
        self.points, self.n_neighbors = rows, n_neighbors
        self.seeks_clumps, self.clump_radius = seeks_clumps, 0.0
        # Positions in the sample: of each point, and of the first row that each row equals.
        self.positions, self.originals = np.arange(rows.shape[0]), np.arange(rows.shape[0])
        self.merged: list[SampleRows] = []
        self.remote: list[SampleRows] = []
        self.recall: float | None
        self.partition: Partition | None

    def drop_repeats(self, min_rows: int) -> int:
        """Keep the first of equal rows, unless under `min_rows` would be left; return how many."""
        firsts = repeats(self.points)
        while len(kept := np.flatnonzero(firsts == np.arange(len(firsts)))) >= min_rows:
            self.originals = self.positions[firsts][np.searchsorted(self.positions, self.originals)]
            self._keep(kept)
            firsts = near_repeats(self.points, self.neighbors)
            if np.array_equal(firsts, np.arange(len(kept))):
                break
        return len(kept)

    def merge_clumps(self, min_rows: int) -> None:
        """Keep one row of each clump. A clump larger than a neighbourhood takes several rounds."""
        radius = self.clump_radius
        while radius:
            stays = _thin(self.neighbors, radius)
            if stays.all() or stays.sum() < max(min_rows, _MIN_CLUMPS):
                return
            self.merged.append(self._remove(~stays))
            radius = max(radius, self.clump_radius)

    def leave_out(self, remote: Array) -> None:
        self.remote.append(self._remove(remote))

    def sample(self, count: int, seed: int) -> SampleRows:
        """A random draw from the points and the remote rows."""
        parts = [SampleRows(self.points, self.positions), *self.remote]
        positions = np.concatenate([part.positions for part in parts])
        positions = positions[draw_rows(len(positions), count, seed)]
        rows = [part.rows[np.flatnonzero(np.isin(part.positions, positions))] for part in parts]
        dense = isinstance(self.points, np.ndarray)
        return SampleRows(np.vstack(rows) if dense else scipy.sparse.vstack(rows, "csr"), positions)

    def _remove(self, leaving: Array) -> SampleRows:
        part = SampleRows(self.points[np.flatnonzero(leaving)], self.positions[leaving])
        self._keep(np.flatnonzero(~leaving))
        return part

    def _keep(self, kept: Array) -> None:
        vars(self).pop("neighbors", None)  # to make room for the new ones
        if len(kept) < len(self.positions):
            self.points, self.positions = self.points[kept], self.positions[kept]
        count = min(self.n_neighbors, len(kept) - 1)
        index = build_index(self.points, approximate_for=count)
        self.neighbors = kneighbors(index, count)
        self.recall = index.recall
        self.partition = index.partition if isinstance(index, ApproximateIndex) else None
        if self.seeks_clumps:
            self.clump_radius = _clump_radius(index.exact(), self.neighbors)


def repeats(rows: Matrix) -> Array:
    """For each row, the position of the first that equals it."""
    firsts, suspects = np.arange(rows.shape[0]), _may_repeat(rows)
    first: dict[bytes, int] = {}
    for at, row in zip(suspects.tolist(), _row_bytes(rows, suspects), strict=True):
        firsts[at] = first.setdefault(sha256(row).digest(), at)
    return firsts


def _may_repeat(rows: Matrix) -> Array:
    """The positions of the rows that a quick hash cannot tell from all others."""
    if not isinstance(rows, np.ndarray):
        return np.arange(rows.shape[0])
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1], dtype=np.uint64) | 1
    bands = np.array_split(rows, min(rows.size // _BAND_CELLS + 1, len(rows)))
    hashes = np.concatenate([(band + 0).view(f"u{rows.itemsize}") @ factors for band in bands])
    _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    return np.flatnonzero(sizes[groups] > 1)


def _row_bytes(rows: Matrix, positions: Array) -> Iterator[bytes]:
    if isinstance(rows, np.ndarray):
        # Adding zero makes -0.0 and 0.0 the same bytes.
        return ((rows[at] + 0).tobytes() for at in positions)
    rows = rows.sorted_indices()
    rows.eliminate_zeros()
    spans = map(slice, rows.indptr[positions], rows.indptr[positions + 1])
    return (rows.indices[span].tobytes() + rows.data[span].tobytes() for span in spans)


def near_repeats(points: Matrix, neighbors: Neighbors) -> Array:
    """Like `repeats`, for rows whose distance is only rounding, and far under a typical edge."""
    lengths = np.sqrt(squared_lengths(points, FLOAT64))[:, None]
    limits = np.minimum(_ROUNDING * lengths, COINCIDENT * np.median(neighbors.distances[:, -1]))
    starts, slots = np.nonzero(neighbors.distances <= limits)
    cells, size = (starts, neighbors.rows[starts, slots]), len(limits)
    edges = scipy.sparse.csr_array((np.ones(len(starts)), cells), shape=(size, size))
    groups = connected_components(edges, directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]


def _clump_radius(index: Index, neighbors: Neighbors) -> float:
    """The distance within which rows are measurements of one thing, or 0 if there is none.

    It shows as a gap in the distances from a row to its neighbours, which chance cannot explain.
    """
    size, last_distances = len(neighbors.rows), neighbors.distances[:, -1]
    if size < 2 * _MIN_CLUMPS:
        return 0.0
    drawn = draw_rows(size, _DRAWN, 0)
    probes = np.concatenate([drawn, np.argsort(last_distances, kind="stable")[:_CROWDED]])
    distances = index.search(index.reference[probes], _LARGEST, probes).distances
    gaps = np.diff(np.log(np.maximum(distances, np.finfo(float).tiny)), axis=1)
    ranks = np.arange(1, _LARGEST)
    by_gap = np.where(gaps > np.log(_LEAST_GAP), gaps * ranks, 0)
    last, evidence = by_gap.argmax(axis=1), by_gap.max(axis=1)

    typical = slice(len(drawn))
    wide = gaps > np.log(_WIDE_GAP)
    common = wide[typical].mean(axis=0) > _WIDE_GAP**-ranks + _MARGIN
    clumped = (wide & common)[np.arange(len(probes)), last] | (evidence > _LIKELY)
    if clumped[typical].mean() > _MARGIN:
        widest = np.median(distances[typical, -1]) / _NARROWER_IF_COMMON
    else:
        clumped, widest = evidence > _CERTAIN, np.median(last_distances) / _NARROWER_IF_RARE
    radii = distances[np.arange(len(probes)), last]
    radii = radii[clumped & (radii < widest)]
    if not len(radii):
        return 0.0
    radius = float(min(2 * np.median(radii), widest))
    sizes = 1 + np.count_nonzero(distances[typical] < radius, axis=1)
    return radius if size * np.mean(1 / sizes) >= _MIN_CLUMPS else 0.0


def _thin(neighbors: Neighbors, radius: float) -> Array:
    """A mask of rows to keep: those that rank first, at random, among neighbours in the radius."""
    # Ranked by position, a sorted chain of close rows would shrink to its first row.
    ranks = np.random.default_rng(0).permutation(len(neighbors.rows))
    outranked = (neighbors.distances < radius) & (ranks[neighbors.rows] < ranks[:, None])
    return np.count_nonzero(outranked, axis=1) == 0
