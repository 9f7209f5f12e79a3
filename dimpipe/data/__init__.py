"""`Dataset`, a matrix with labels and pending edits, and `Block`, the part that a method sees."""
