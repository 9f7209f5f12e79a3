# The 20 pixels that say most about the digit and least about each other.
input: example:digits
steps:
  - select_filter: {criterion: mrmr, search: forward, n_features: 20}
evaluate: {learner: knn}
output: ../results/select_filter
