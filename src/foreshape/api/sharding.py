"""The part of a result that spreads a run over a mesh of devices."""

from foreshape.engine.inference import Inference


class Sharding:
    """A base of `Result`."""

    inference: Inference
