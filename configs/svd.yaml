# Truncated SVD: like PCA, but about the origin instead of the mean.
input: example:digits
steps:
  - svd: {n_components: 10}
output: ../results/svd
