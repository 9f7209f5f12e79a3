"""Datasets, blocks, passes, the memory budget and the base class of steps."""
