"""Linear algebra that several methods use."""
