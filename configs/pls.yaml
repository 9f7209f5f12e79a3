# How many PLS components tell the digits apart? `export --what features` gives each pixel's VIP.
input: example:digits
steps: [pls]
sweep:
  pls.n_components: {from: 1, to: 20}
evaluate: {learner: knn}
output: ../results/pls
