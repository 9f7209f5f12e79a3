"""A file for each format, each returning a Dataset."""
