# Every pixel that a forest finds more telling than shuffled copies of the pixels.
input: example:digits
steps:
  - select_embedded:
      method: {boruta: {max_iter: 20}}
      learner:
        estimator: {class: sklearn.ensemble.RandomForestClassifier, params: {n_estimators: 10}}
output: ../results/boruta
