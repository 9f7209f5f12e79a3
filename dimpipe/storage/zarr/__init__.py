"""Checked reads and writes of Zarr arrays."""
