"""Steps that unroll a curved surface, from the graph of its nearest neighbours."""
