# The principal components of 1,797 handwritten digits.
input: example:digits
steps:
  - pca: {n_components: 0.95}   # as many as hold 95% of the variance
output: ../results/digits
