"""File formats, each with its reader and any writer."""
