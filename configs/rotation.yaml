# Principal components of 13 measurements of wines, counted from the data and then rotated.
input: example:wine
steps:
  - standardize
  - pca:
      n_components: auto        # those that beat shuffled data
      rotation: varimax         # promax lets the scores correlate
output: ../results/rotation
