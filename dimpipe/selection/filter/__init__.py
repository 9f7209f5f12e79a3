"""The `select_filter` step and its criteria."""
