# The 20 pixels whose gates stay open longest, scored on a fifth of the rows.
input: example:digits
steps:
  - standardize
  - select_embedded: {learner: logistic, n_features: 20}
evaluate: {learner: logistic, test: 0.2}
output: ../results/select_embedded
