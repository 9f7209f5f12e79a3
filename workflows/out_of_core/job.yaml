# Reduces a generated store several times the size of its memory budget.
input: data/x.zarr
steps:
  - standardize
  - pca: {n_components: 32}
output: data/result
memory: 500MB
