"""Runs passes over a dataset with Dask, inside the memory budget, and resumes them."""
