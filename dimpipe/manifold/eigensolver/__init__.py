"""The smallest eigenpairs of a sparse matrix, for `lle` and `laplacian_eigenmaps`."""
