"""Sparse matrices in files."""
