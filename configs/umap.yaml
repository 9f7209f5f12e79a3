# Draws the handwritten digits in two dimensions, from their leading principal components.
input: example:digits
steps:
  - pca: {n_components: 30}
  - umap: {n_neighbors: 15, min_dist: 0.1}
output: ../results/umap
