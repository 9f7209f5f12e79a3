"""A YAML job: parsing, planning and running it."""
