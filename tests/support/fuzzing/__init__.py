"""Seeded random ONNX graphs, and the trial that holds foreshape against onnxruntime on each."""

from support.fuzzing.models import random_feeds, random_model, random_sizes

__all__ = ["random_feeds", "random_model", "random_sizes"]
