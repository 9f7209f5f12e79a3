# The 12 pixels with which a classifier does best. A job with a wrapper evaluates itself.
input: example:digits
steps:
  - select_wrapper: {learner: lda, search: {forward: {floating: true}}, cv: 5, n_features: 12}
output: ../results/select_wrapper
