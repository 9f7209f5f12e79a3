"""Approximate neighbours by Faiss's inverted file: only the clusters near a query are scanned."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.neighbors.exact import ExactIndex, Neighbours
from dimpipe.neighbors.search import Index, build_index
from dimpipe.stats.kmeans import kmeans
from dimpipe.stats.sampling import draw_rows
from dimpipe.units import MB

# What loading Faiss adds to a process.
_FAISS_BYTES = 100 * MB
_ROWS_PER_CENTRE, _ITERATIONS = 32, 4
# Up to this many rows, an approximate search saves too little to be worth its misses.
_MOST_EXACT_ROWS = 100_000
_RECALL_QUERIES, _WANTED_RECALL = 500, 0.98
# Scanning more of the clusters than this is slower than BLAS on all of them.
_MOST_PROBED_SHARE = 1 / 16


@dataclass(frozen=True, eq=False)
class InvertedFile:
    index: Any

    @classmethod
    def of(cls, rounded: Array) -> Self:
        """Of float32 rows. The same rows always give the same index."""
        import faiss

        height, width = rounded.shape
        count = round(2 * height**0.5)
        sample = rounded[draw_rows(height, _ROWS_PER_CENTRE * count, seed=0)]
        centres = faiss.IndexFlatL2(width)
        centres.add(kmeans(sample, count, 0, _ITERATIONS).centres)
        index = faiss.IndexIVFFlat(centres, width, count)
        index.add(rounded)
        return cls(index)

    @property
    def clusters(self) -> int:
        return int(self.index.nlist)

    def candidates(self, rounded: Array, count: int, probes: int) -> Array:
        """The nearest rows within so many clusters, and -1 where those have too few."""
        import faiss

        # The caller is one of several threads already. The setting is that thread's own.
        threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)
        try:
            options = faiss.SearchParametersIVF()
            options.nprobe = probes
            return np.asarray(self.index.search(rounded, count, params=options)[1])
        finally:
            faiss.omp_set_num_threads(threads)


@dataclass(frozen=True, eq=False)
class ApproximateIndex:
    """Distances are exact, but some true neighbours are missed."""

    exact: ExactIndex
    file: InvertedFile
    probes: int
    recall: float = 0.0
    """The share of true neighbours that it finds, measured on a sample of the reference."""

    @property
    def reference(self) -> Array:
        return self.exact.reference

    def search(self, queries: Array, count: int, own: Array | None = None) -> Neighbours:
        own = np.full(len(queries), -1) if own is None else own
        candidates = self.file.candidates(self.exact.round(queries), count + 1, self.probes)
        return self.exact.among(candidates, np.inf, queries, count, own)


def quickest_index(reference: Matrix, count: int) -> Index:
    """Approximate for very many dense rows that suit no tree, if that keeps a high recall."""
    exact = build_index(reference)
    if not isinstance(exact, ExactIndex) or exact.tree or len(reference) <= _MOST_EXACT_ROWS:
        return exact
    own = draw_rows(len(reference), 2 * _RECALL_QUERIES, seed=1)
    truth = exact.search(reference[own], count, own).distances[:, -1:]

    def recall(index: ApproximateIndex, part: slice) -> float:
        found = index.search(reference[own[part]], count, own[part])
        return float(np.mean(found.distances <= truth[part]))

    index = ApproximateIndex(exact, InvertedFile.of(exact.rounded), probes=2)
    while index.probes <= _MOST_PROBED_SHARE * index.file.clusters:
        # Half of the sample chooses the setting, and the other half measures it.
        if recall(index, slice(0, None, 2)) >= _WANTED_RECALL:
            return replace(index, recall=recall(index, slice(1, None, 2)))
        index = replace(index, probes=index.probes + index.probes // 2)
    return exact


def approximation_bytes(rows: int, width: int) -> int:
    """What `quickest_index` may add to an exact index. Faiss's lists grow by doubling."""
    return 0 if rows <= _MOST_EXACT_ROWS else _FAISS_BYTES + 2 * rows * (4 * width + 8)
