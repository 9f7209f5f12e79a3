"""Nearest neighbours. Import from here: these functions choose the search that suits the rows."""

from dimpipe.neighbors.exact import search_bytes
from dimpipe.neighbors.search import build_index, kneighbors

__all__ = ["build_index", "kneighbors", "search_bytes"]
