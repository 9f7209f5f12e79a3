"""Kernel functions, and the feature space of some landmarks."""
