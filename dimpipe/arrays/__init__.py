"""Plain NumPy and SciPy arrays: their types, reused buffers, moments and compiled loops."""
