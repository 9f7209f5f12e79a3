"""What steps are worth on rows that they were not fitted on."""
