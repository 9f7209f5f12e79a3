# A model that takes in later rows: dimpipe update results/update NEW_ROWS results/updated
input: example:digits
steps:
  - standardize
  - pca:
      n_components: 10
      save_moments: true        # the default does so up to 2,000 columns
output: {path: ../results/update, rows: false}
