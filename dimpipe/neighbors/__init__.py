"""Nearest neighbours by Euclidean distance. Of tied neighbours, the lower row comes first.

Import from here. Each of the three ways in chooses the quickest search for its input:

- `build_index` and `kneighbors`, for one set of columns;
- `kneighbors_by_subset`, for many overlapping subsets of the columns;
- `PrefixSearch`, for the first column, the first two, and so on.
"""

from dimpipe.neighbors.approximate import ApproximateIndex, Partition
from dimpipe.neighbors.exact import Index, Neighbors
from dimpipe.neighbors.prefixes import PrefixSearch
from dimpipe.neighbors.search import (
    approximate_index_bytes,
    build_index,
    kneighbors,
    restore_index,
    search_bytes,
    self_search_bytes,
)
from dimpipe.neighbors.subsets import kneighbors_by_subset

__all__ = [
    "ApproximateIndex",
    "Index",
    "Neighbors",
    "Partition",
    "PrefixSearch",
    "approximate_index_bytes",
    "build_index",
    "kneighbors",
    "kneighbors_by_subset",
    "restore_index",
    "search_bytes",
    "self_search_bytes",
]
