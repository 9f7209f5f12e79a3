"""Approximate neighbours by an inverted file: only the clusters near a query are scanned."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.engine.executor import blas_threads
from dimpipe.engine.passes import map_tasks
from dimpipe.neighbors.exact import DenseIndex, Index, Neighbors
from dimpipe.stats.kmeans import kmeans
from dimpipe.stats.sampling import draw_rows

_ROWS_PER_CENTER, _KMEANS_ITERATIONS = 32, 4
_RECALL_QUERIES, _MIN_RECALL = 500, 0.99
# The reaches that are tried. The last scans nearly every cluster that could hold a neighbour.
_REACHES = (*(0.2 * 1.2 ** np.arange(16)), 5, 10, 30, 100)
# So many queries are scanned together. They share each cluster while it is in the cache.
BATCH = 1024
_BATCHES_PER_TASK = 16


@dataclass(frozen=True, eq=False)
class Partition:
    """All that an approximate index learns, as plain arrays from which it is quickly made again."""

    centers: Array
    clusters: Array
    """The cluster of each reference row."""
    reach: float
    """How far a query looks beyond its own cluster: see `scan_clusters`."""


@dataclass(frozen=True, eq=False)
class ApproximateIndex(Index):
    """An index whose distances are exact, but which misses some true neighbours."""

    reference: Array
    dense: DenseIndex
    partition: Partition
    panels: Array
    """The rows in float32, cluster by cluster, each cluster padded to whole panels."""
    starts: Array
    """The first panel of each cluster, and the end of the last."""
    members: Array
    """The row in each lane of the panels, or -1."""
    recall: float | None = None

    @classmethod
    def of(cls, dense: DenseIndex, partition: Partition) -> Self:
        from dimpipe.neighbors.cluster_loops import LANES, in_panels

        sizes = np.bincount(partition.clusters, minlength=len(partition.centers))
        starts = np.append(0, np.cumsum(-(-sizes // LANES)))
        padding = LANES * starts[:-1] - (np.cumsum(sizes) - sizes)
        members = np.full(LANES * starts[-1], -1, np.int32)
        lanes = np.arange(sizes.sum()) + np.repeat(padding, sizes)
        # NumPy sorts 16-bit numbers by radix, ten times as quickly.
        clusters = partition.clusters.astype(np.min_scalar_type(len(sizes)))
        members[lanes] = np.argsort(clusters, kind="stable")
        panels = in_panels(dense.rounded, members)
        return cls(dense.reference, dense, partition, panels, starts, members)

    @classmethod
    def tuned(cls, dense: DenseIndex, n_neighbors: int, max_share: float) -> Self | None:
        """The index with the least reach that gives a high recall.

        None if a query would have to measure more than `max_share` of the rows.
        """
        reference, index = dense.reference, cls.of(dense, _partition(dense.rounded))
        sample = draw_rows(len(reference), 2 * _RECALL_QUERIES, seed=1)
        # Half of the sample chooses the setting, and the other half measures it.
        halves = sample[::2], sample[1::2]
        radii = map_tasks(_true_radii, (dense, n_neighbors), halves, label="measuring recall")

        def trial(index: Self, half: int) -> tuple[float, float]:
            """The recall, and the share of the rows that a query measures."""
            rows, queries = halves[half], reference[halves[half]]
            candidates, measured = index._candidates(queries, n_neighbors)
            found = dense.rerank(candidates, np.inf, queries, n_neighbors, rows)
            recall = float(np.mean(found.distances <= radii[half]))
            return recall, measured / len(rows) / len(index.members)

        for reach in _REACHES:
            index = replace(index, partition=replace(index.partition, reach=float(reach)))
            recall, share = trial(index, 0)
            if share > max_share:
                break
            if recall >= _MIN_RECALL:
                return replace(index, recall=trial(index, 1)[0])
        return None

    def exact(self) -> Index:
        return self.dense

    def search_order(self) -> Array:
        return self.members[self.members >= 0]

    def _search(self, queries: Array, n_neighbors: int, exclude: Array) -> Neighbors:
        candidates, _ = self._candidates(queries, n_neighbors)
        return self.dense.rerank(candidates, np.inf, queries, n_neighbors, exclude)

    def _candidates(self, queries: Array, n_neighbors: int) -> tuple[Array, int]:
        """One more than the neighbours, as a query may find itself; and the rows measured."""
        from dimpipe.neighbors.cluster_loops import scan_clusters

        clusters = self.partition.centers, self.panels, self.starts, self.members
        candidates, measured = np.empty((len(queries), n_neighbors + 1), np.int32), 0
        for top in range(0, len(queries), BATCH):
            rounded = self.dense.round(queries[top : top + BATCH])
            found, count = scan_clusters(rounded, *clusters, self.partition.reach, n_neighbors + 1)
            candidates[top : top + BATCH] = found
            measured += count
        return candidates, measured


def cluster_count(n_rows: int) -> int:
    """This many balance the time spent on the centres with that spent on the rows."""
    return round(1.5 * n_rows**0.5)


def _partition(rows: Array) -> Partition:
    """Clusters of float32 rows. The same rows always give the same ones."""
    n_clusters = cluster_count(len(rows))
    sample = rows[draw_rows(len(rows), _ROWS_PER_CENTER * n_clusters, seed=0)]
    with blas_threads(1):
        start = draw_rows(len(sample), n_clusters, seed=0)
        centers = np.ascontiguousarray(kmeans(sample, start, _KMEANS_ITERATIONS).centers)
    tops = range(0, len(rows), BATCH * _BATCHES_PER_TASK)
    parts = map_tasks(_nearest_centers, (rows, centers), tops, label="clustering")
    return Partition(centers, np.concatenate(parts), reach=0.0)


def _nearest_centers(shared: tuple[Array, Array], first: int) -> Array:
    from dimpipe.neighbors.cluster_loops import center_distances

    rows, centers = shared
    tops = range(first, len(rows), BATCH)[:_BATCHES_PER_TASK]
    return np.concatenate([center_distances(rows[top : top + BATCH], centers)[1] for top in tops])


def _true_radii(shared: tuple[DenseIndex, int], rows: Array) -> Array:
    dense, n_neighbors = shared
    return dense.search(dense.reference[rows], n_neighbors, rows).distances[:, -1:]
