"""Functions of an inferred graph."""
