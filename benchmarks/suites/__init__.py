"""One suite to a module, each with a `run()` that prints Markdown."""
