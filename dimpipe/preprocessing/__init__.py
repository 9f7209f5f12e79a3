"""Steps that prepare columns and rows."""
