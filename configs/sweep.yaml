# How many components are enough to tell the digits apart? One fit for each fold answers for all.
input: example:digits
steps: [pca]
sweep:
  pca.n_components: {from: 1, to: 40}
evaluate: {learner: knn}
output: ../results/sweep
