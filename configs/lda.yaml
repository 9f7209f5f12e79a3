# The two axes along which three cultivars of wine lie furthest apart, scored on held-out rows.
input: example:wine
steps: [lda]
evaluate: {learner: knn}
output: ../results/lda
