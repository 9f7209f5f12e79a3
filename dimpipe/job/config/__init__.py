"""A job as it is written: YAML, overrides, sweeps and the schema."""
