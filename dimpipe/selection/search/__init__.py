"""Searches over subsets of columns, for filters and wrappers."""
