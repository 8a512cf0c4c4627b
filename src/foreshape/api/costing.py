"""The part of a result that says what a run costs, and where it runs."""

from foreshape.engine.inference import Inference


class Costing:
    """A base of `Result`."""

    inference: Inference
