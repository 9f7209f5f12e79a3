"""Containers of named arrays: Zarr, HDF5, NetCDF, NumPy and MATLAB."""
