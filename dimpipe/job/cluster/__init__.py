"""The `cluster` section of a job: starting workers, checking them and replacing lost ones."""
