# Unrolls a swiss roll, keeping distances along it.
input: example:swiss_roll
steps:
  - isomap: {n_components: 2, n_neighbors: 12}
output: ../results/isomap
