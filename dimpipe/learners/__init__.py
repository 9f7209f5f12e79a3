"""The models that score subsets of columns, with their folds and metrics."""
