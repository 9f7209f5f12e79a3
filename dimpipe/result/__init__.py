"""The result folder: writing it safely and reading it back."""
