"""The `nmf` step."""
