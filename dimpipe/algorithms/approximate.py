"""Approximate neighbours by Faiss's inverted file: only the clusters near a query are scanned."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dimpipe.algorithms.kmeans import kmeans
from dimpipe.algorithms.sampling import draw_rows
from dimpipe.numerics.arrays import Array
from dimpipe.units import MB

FAISS_BYTES = 100 * MB
"""What loading Faiss adds to a process."""

_ROWS_PER_CENTRE, _ITERATIONS = 32, 4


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
