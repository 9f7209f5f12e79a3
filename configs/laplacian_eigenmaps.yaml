# Finds the position along a swiss roll, as the smoothest function on its neighbour graph.
input: example:swiss_roll
steps:
  - laplacian_eigenmaps: {n_components: 2, weights: heat}   # or connectivity
output: ../results/laplacian_eigenmaps
