"""Statistics and samples of a dataset that several methods use."""
