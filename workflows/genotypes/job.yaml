# The ancestry of a cohort: ten components of its common, well-called and unlinked variants.
input: data/cohort.bed
steps:
  - filter_columns: {max_missing: 0.05, min_maf: 0.01, max_correlation: 0.45, window: 50}
  - impute
  - standardize: {scale: binomial}
  - pca: {n_components: 10}
output: data/result
memory: 1GB
