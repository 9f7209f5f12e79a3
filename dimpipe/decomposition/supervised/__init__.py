"""Projections that use the target: `lda` and `pls`."""
