"""UMAP: the fuzzy graph, its spectral start, the layout, and their compiled loops."""
