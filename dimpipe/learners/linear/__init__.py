"""The linear learners: `linear`, `ridge` and `logistic`."""
