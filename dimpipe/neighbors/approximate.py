"""Approximate neighbours by Faiss's inverted file: only the clusters near a query are scanned."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.neighbors.exact import DenseIndex, Index, Neighbors
from dimpipe.stats.kmeans import kmeans
from dimpipe.stats.sampling import draw_rows

_ROWS_PER_CENTER, _KMEANS_ITERATIONS = 32, 4
_RECALL_QUERIES, _MIN_RECALL = 500, 0.98
# Scanning more of the clusters than this is slower than BLAS on all of them.
_MAX_PROBED_SHARE = 1 / 16


@dataclass(frozen=True, eq=False)
class ApproximateIndex(Index):
    """An index whose distances are exact, but which misses some true neighbours."""

    reference: Array
    dense: DenseIndex
    inverted_file: Any
    n_probes: int
    """How many clusters a query scans."""
    recall: float | None = None

    @classmethod
    def if_quicker(cls, dense: DenseIndex, n_neighbors: int) -> Self | None:
        """The index with the fewest probes that reach a high recall; None if that takes many."""
        reference = dense.reference
        sample = draw_rows(len(reference), 2 * _RECALL_QUERIES, seed=1)
        true_radius = dense.search(reference[sample], n_neighbors, sample).distances[:, -1:]

        def recall(index: Index, half: slice) -> float:
            found = index.search(reference[sample[half]], n_neighbors, sample[half])
            return float(np.mean(found.distances <= true_radius[half]))

        index = cls(reference, dense, _inverted_file(dense.rounded), n_probes=2)
        while index.n_probes <= _MAX_PROBED_SHARE * index.inverted_file.nlist:
            # Half of the sample chooses the setting, and the other half measures it.
            if recall(index, slice(0, None, 2)) >= _MIN_RECALL:
                return replace(index, recall=recall(index, slice(1, None, 2)))
            index = replace(index, n_probes=index.n_probes + index.n_probes // 2)
        return None

    def exact(self) -> Index:
        return self.dense

    def _search(self, queries: Array, n_neighbors: int, exclude: Array) -> Neighbors:
        import faiss

        options = faiss.SearchParametersIVF()
        options.nprobe = self.n_probes
        # The caller is already one of several threads. OpenMP's setting affects only this one.
        threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)
        try:
            rounded = self.dense.round(queries)
            _, candidates = self.inverted_file.search(rounded, n_neighbors + 1, params=options)
        finally:
            faiss.omp_set_num_threads(threads)
        return self.dense.rerank(candidates, np.inf, queries, n_neighbors, exclude)


def _inverted_file(rows: Array) -> Any:
    """Faiss's index of float32 rows. The same rows always give the same clusters."""
    import faiss

    n_rows, width = rows.shape
    n_clusters = round(2 * n_rows**0.5)
    sample = rows[draw_rows(n_rows, _ROWS_PER_CENTER * n_clusters, seed=0)]
    start = draw_rows(len(sample), n_clusters, seed=0)
    quantizer = faiss.IndexFlatL2(width)
    quantizer.add(kmeans(sample, start, _KMEANS_ITERATIONS).centers)
    index = faiss.IndexIVFFlat(quantizer, width, n_clusters)
    index.add(rows)
    return index
