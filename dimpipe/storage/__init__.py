"""Stored matrices that can be read a tile at a time, and scratch space."""
