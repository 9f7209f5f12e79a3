"""The `select_embedded` step, and learners that weigh the columns as they fit."""
