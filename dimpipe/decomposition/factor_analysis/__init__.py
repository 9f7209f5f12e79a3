"""The `factor_analysis` step."""
