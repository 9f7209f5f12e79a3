"""Where values are kept: checked reads, aligned writes and scratch space."""
