"""Computations made of passes, shared by steps."""
