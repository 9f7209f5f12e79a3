"""The leading singular values and vectors of a dataset, with their error."""
