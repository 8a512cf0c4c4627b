"""Spread an inferred graph over a mesh of devices."""
