"""The `pca` and `svd` steps."""
