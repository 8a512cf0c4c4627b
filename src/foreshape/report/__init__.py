"""Show a result to people: as one self-contained HTML page, and as a table in a notebook."""
