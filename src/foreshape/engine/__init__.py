"""Walk a graph or answer one call: caches, requirements, control flow and values."""
