# Every family of method, each asked for 10 columns from the 64 pixels of the digits.
input: example:digits
compare:
  pca: [{pca: {n_components: 10}}]
  svd: [{svd: {n_components: 10}}]
  kernel_pca: [{kernel_pca: {n_components: 10}}]
  nmf: [{nmf: {n_components: 10}}]
  factor_analysis: [{factor_analysis: {n_components: 10}}]
  ica: [{ica: {n_components: 10}}]
  isomap: [{isomap: {n_components: 10}}]
  lle: [{lle: {n_components: 10}}]
  laplacian_eigenmaps: [{laplacian_eigenmaps: {n_components: 10}}]
  umap: [{umap: {n_components: 10}}]
  lda: [lda]  # ten classes allow nine
  pls: [{pls: {n_components: 10}}]
  select_filter: [{select_filter: {n_features: 10}}]
  select_wrapper: [{select_wrapper: {n_features: 10, learner: knn}}]
  select_embedded: [{select_embedded: {n_features: 10}}]
evaluate: {learner: knn}
output: ../../results/methods
