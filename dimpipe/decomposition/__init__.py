"""Steps that factor the data."""
