"""The `kernel_pca` step."""
