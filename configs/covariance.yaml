# The covariance and correlation matrices alone, in one pass. No rows are written.
input: example:digits
steps:
  - covariance
output: ../results/covariance
