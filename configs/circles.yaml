# Two concentric circles. No straight line parts them, so pca cannot; the first kernel component does.
input: example:circles
steps:
  - kernel_pca: {n_components: 2, kernel: rbf, gamma: 4}
output: ../results/circles
