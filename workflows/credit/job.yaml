# The columns from which LightGBM should predict defaults, as many as help it.
# `python -m workflows.credit` generates the table, and fills in the paths.
input:
  path: data/january.parquet
  id: loan
  target: defaulted
  groups: customer
  categorical: auto
steps:
  - select_embedded:
      method: rfe
      learner:
        estimator:
          class: lightgbm.LGBMClassifier
          params: {n_estimators: 60, num_leaves: 15, min_child_samples: 50}
evaluate: {test: 0.2}
output: data/result
