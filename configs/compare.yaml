# Which way to three columns suits these wines? Every list is scored on the same folds.
input: example:wine
compare:
  pca: [standardize, {pca: {n_components: 3}}]
  factors: [standardize, {factor_analysis: {n_components: 3}}]
  best alone: [standardize, {select_filter: {n_features: 3}}]
  best together: [standardize, {select_wrapper: {learner: lda, n_features: 3}}]
evaluate: {learner: lda}
output: ../results/compare
