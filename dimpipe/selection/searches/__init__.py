"""Searches propose subsets. They know nothing of how or where those are scored."""
