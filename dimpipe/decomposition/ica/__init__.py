"""The `ica` step."""
