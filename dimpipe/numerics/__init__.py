"""Plain arrays in and out: moments, eigenpairs, sparse products."""
